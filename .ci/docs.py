"""Compiles or runs every code block of the given files, from the repository's root, after `make`.

In Markdown a block is fenced, and names its language. In the manual of hive.h it follows an empty
line and is indented by four spaces: sh if it starts with a command, c if it has a semicolon, and
otherwise text.

c, cpp  With an #include it is a whole file. Without, it is a function's body, which may use the
        names of docs.h. Either must compile with no warning.
python  It must compile.
cmake   Each line must be one of package/CMakeLists.txt, which `make check-package` builds.
text    It is not code.
sh      It must parse, and the files under examples/ that it names must exist. Then, line by line:
        - `make` is a dry run, as is the building of a program that `make check` doesn't build.
        - `cc`, `c++`, `export`, and programs under build/ or ./ run in a scratch folder. Each must
          succeed, or be still at work when the block ends. A program gets PATIENCE seconds, or
          until it listens, before the next line starts.
        - Any other command, such as pip or sudo, is not run.
        All stays on loopback: --listen gets a free port, --announce is dropped, and ADDR or a
        HOST:PORT is the last listener. A .c file that doesn't exist is the last whole program,
        book.txt is some text, and mine.safetensors is a checkpoint.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path.cwd()
PATIENCE = 3
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
ADDRESS = r"\bADDR\b|\[[0-9a-f:]+\]:\w+|[\w.-]+:(?:PORT|\d+)\b"
COMMAND = r"(cc|c\+\+|make|export) |build/|\./"
tally: Counter[str] = Counter()


class Failure(Exception):
    pass


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if result.returncode != 0:
        raise Failure(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
    return result.stdout


def markdown_blocks(text):
    for block in re.finditer(r"^( *)```(\S*)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL):
        yield block.start(), block[2], re.sub(f"(?m)^{block[1]}", "", block[3])


def manual_blocks(text):
    manual = text[: text.index("#ifndef HIVE_H")]
    # An empty line goes on with the block, unless a command follows it.
    lines = rf"(?<=\n//\n)//     .*\n(?://     .*\n|//\n(?=//     (?!{COMMAND})))*"
    for block in re.finditer(lines, manual):
        code = re.sub(r"(?m)^//(     )?", "", block[0])
        language = "sh" if re.match(COMMAND, code) else "c" if ";" in code else "text"
        yield block.start(), language, code


class Program:
    """A command in the background, with its output in a file."""

    def __init__(self, line, folder, environment):
        self.line = line
        descriptor, self.log = tempfile.mkstemp(dir=folder)
        self.process = subprocess.Popen(
            ["sh", "-c", line],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            start_new_session=True,
        )
        os.close(descriptor)

    def output(self):
        return Path(self.log).read_text(errors="replace")

    def settle(self, seconds):
        """Waits until it ends or listens, and returns its address in the second case."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            if listening := re.search(r"listening on (\S+)\n", self.output()):
                return listening[1]
            time.sleep(0.02)
        return None

    def check(self):
        if self.process.poll():
            raise Failure(f"{self.line}\n{self.output()}")

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Terminal:
    """Runs the lines of one sh block."""

    def __init__(self, folder, cleanup):
        self.folder = folder
        self.cleanup = cleanup
        self.environment = {"PATH": os.environ["PATH"]}
        self.programs = []
        self.address = None

    def start(self, line, seconds):
        program = Program(line, self.folder, self.environment)
        self.cleanup.callback(program.stop)
        self.programs.append(program)
        self.address = program.settle(seconds) or self.address
        program.check()

    def listener(self, _match):
        if not self.address:
            self.start("build/hive node", 60)
        return self.address

    def on_loopback(self, line):
        line = re.sub(r"--announce[ =]\S+", "", line)
        line = re.sub(r"--listen[ =]\S+", "--listen=LOOPBACK", line)
        return re.sub(ADDRESS, self.listener, line).replace("LOOPBACK", "127.0.0.1:0")

    def enter(self, line, whole_program):
        words = [word for word in shlex.split(line) if not re.match(r"[A-Z_]+=", word)]
        command = words[0] if words else "export"
        if command == "make":
            run("sh", "-c", re.sub(r"\bmake\b", "make --dry-run", line), env=self.environment)
        elif command.startswith("build/") and not (self.folder / command).exists():
            run("make", "--dry-run", command, env=self.environment)
        elif command in ("cc", "c++"):
            for word in words:
                if word.endswith(".c") and not (self.folder / word).exists():
                    (self.folder / word).write_text(whole_program)
            run("sh", "-c", line.replace(" -O2", ""), cwd=self.folder)
        elif command == "export":
            script = f"set -ae; {self.on_loopback(line)}; env -0"
            entries = run("sh", "-c", script, cwd=self.folder, env=self.environment)
            self.environment = dict(entry.split("=", 1) for entry in entries.split("\0")[:-1])
        elif command.startswith(("build/", "./")):
            self.start(self.on_loopback(line), PATIENCE)
        else:
            tally["commands that were only parsed"] += 1

    def finish(self):
        if self.programs:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.programs[-1].process.wait(PATIENCE)
        for program in self.programs:
            program.check()


def make_scratch_folder(cleanup):
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    (folder / "build").mkdir()
    for path in [ROOT / "hive.h", ROOT / "examples", *(ROOT / "build").iterdir()]:
        (folder / path.relative_to(ROOT)).symlink_to(path)
    (folder / "book.txt").symlink_to(ROOT / "hive.h")
    run("build/check/checkpoint", "save", str(folder / "mine.safetensors"))
    return folder


def check_shell(code, whole_program):
    run("sh", "-n", input=code)
    for path in re.findall(r"\bexamples/[\w./-]*\w", code):
        if not (ROOT / path).exists():
            raise Failure(f"there is no {path}")
    with contextlib.ExitStack() as cleanup:
        terminal = Terminal(make_scratch_folder(cleanup), cleanup)
        for line in code.replace("\\\n", " ").splitlines():
            if line := re.sub(r"(^|\s)#.*|&\s*$", "", line).strip():
                terminal.enter(line, whole_program)
        terminal.finish()


def check_c(code, language):
    compiler = ["gcc", "-xc"] if language == "c" else ["g++", "-xc++", "-std=c++17"]
    flags = [*WARNINGS, "-fsyntax-only", "-I.", "-Iexamples"]
    if "#include" not in code:
        code = f'#include ".ci/docs.h"\nint main(void) {{\n#line 1\n{code}}}\n'
        flags.append("-Wno-unused")
    run(*compiler, *flags, "-", input=code)


def check_cmake(code):
    built = (ROOT / ".ci/package/CMakeLists.txt").read_text().splitlines()
    for line in code.splitlines():
        if line not in built:
            raise Failure(f".ci/package/CMakeLists.txt lacks the line {line}")


def check_block(language, code, whole_program):
    if language in ("c", "cpp"):
        check_c(code, language)
    elif language == "sh":
        check_shell(code, whole_program)
    elif language == "python":
        compile(code, "the block", "exec")
    elif language == "cmake":
        check_cmake(code)
    elif language != "text":
        raise Failure("name the block's language: c, cpp, python, cmake, sh or text")
    tally[f"{language} blocks"] += 1


def check_file(path):
    text = Path(path).read_text()
    whole_program = ""
    for offset, language, code in (manual_blocks if path.endswith(".h") else markdown_blocks)(text):
        if language == "c" and "#include" in code:
            whole_program = code
        try:
            check_block(language, code, whole_program)
        except (Failure, SyntaxError) as failure:
            line = text.count("\n", 0, offset) + 1
            print(f"{path}:{line}: {failure}", file=sys.stderr)
            tally["failures"] += 1


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check_file(argument)
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    sys.exit(not tally or "failures" in tally)

"""Compiles hive.h into the package. The rest of the build is in pyproject.toml."""

import re
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.sdist import sdist


def find_header() -> Path:
    here = Path(__file__).resolve().parent
    for folder in (here, here.parent.parent):
        if (folder / "hive.h").is_file():
            return folder / "hive.h"
    raise SystemExit(f"hive.h is not in {here}, nor two folders above: copy it beside setup.py")


def read_version(header: Path) -> str:
    found = re.search(r'#define HIVE_VERSION "(.+)"', header.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{header} defines no HIVE_VERSION")
    return found[1]


HEADER = find_header()


class SourceWithHeader(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        shutil.copyfile(HEADER, Path(base_dir, "hive.h"))


library = Extension(
    "hive._library",
    sources=["library.c"],
    depends=[str(HEADER)],
    include_dirs=[str(HEADER.parent)],
    extra_compile_args=["-g0", "-pthread"],
    extra_link_args=["-pthread"],
)
setup(version=read_version(HEADER), ext_modules=[library], cmdclass={"sdist": SourceWithHeader})

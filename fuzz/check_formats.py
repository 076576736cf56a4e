"""Compares hive.h with the msgpack package and with openssl, on seeded random input.

usage: check_formats.py FORMATS [SEED], where FORMATS is formats.c, built
"""

import json
import math
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random
from typing import Any

import msgpack

VALUES = 3000
KEYS = 40
SIZES = [0, 1, 2, 3, 4, 8, 15, 16, 17, 31, 32, 255, 256]
LONG_SIZES = [65535, 65536]
PKCS8_HEADER = bytes.fromhex("302e020100300506032b657004220420")


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"FAIL {problem}")


def run(*command: str | Path, given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def random_integer(random: Random) -> int:
    bits = random.randrange(65)
    size: int = random.choice([random.getrandbits(bits), (1 << bits) + random.randint(-1, 1)])
    return max(-(2**63), min(random.choice([size, -size]), 2**64 - 1))


def random_text(random: Random, size: int) -> str:
    ranges = random.choice([[(0, 0x80)], [(0, 0x800), (0x800, 0xD800), (0xE000, 0x110000)]])
    return "".join(chr(random.randrange(*random.choice(ranges))) for _ in range(size))


def random_value(random: Random, depth: int) -> Any:
    """Adding 0.0 makes a NaN quiet, as any change of its width would."""
    size = random.choice(SIZES)
    count = random.choice([0, 1, 2, 3, 15, 16])
    seconds = min(random_integer(random), 2**63 - 1)
    makers = [
        lambda: random.choice([None, False, True]),
        lambda: random_integer(random),
        lambda: random_integer(random),
        lambda: struct.unpack("f", random.randbytes(4))[0] + 0.0,
        lambda: random.choice([-0.0, 0.1, math.inf, -math.inf, math.nan]),
        lambda: random_text(random, size),
        lambda: random.randbytes(size),
        lambda: msgpack.ExtType(random.randrange(128), random.randbytes(size)),
        lambda: msgpack.Timestamp(seconds, random.choice([0, random.randrange(10**9)])),
    ]
    containers = [
        lambda: [random_value(random, depth - 1) for _ in range(count)],
        lambda: {random_text(random, 5): random_value(random, depth - 1) for _ in range(count)},
    ]
    return random.choice(makers + containers * depth)()


def as_json(value: Any, single: bool) -> Any:
    """What hive_read_json documents for a value, with floats as their bits."""
    if isinstance(value, float):
        names = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
        return names.get(str(value)) or struct.pack("f" if single else "d", value)
    if isinstance(value, bytes):
        return {"$binary": value.hex()}
    if isinstance(value, msgpack.ExtType):
        return {"$ext": value.code, "data": value.data.hex()}
    if isinstance(value, msgpack.Timestamp):
        return {"$timestamp": value.seconds, "nanoseconds": value.nanoseconds}
    if isinstance(value, list):
        return [as_json(item, single) for item in value]
    if isinstance(value, dict):
        return {key: as_json(item, single) for key, item in value.items()}
    return value


def describe(formats: str, cases: list[bytes]) -> list[Any]:
    return [json.loads(line) for line in run(formats, given=msgpack.packb(cases)).splitlines()]


def check_values(formats: str, values: list[Any], single: bool) -> list[bytes]:
    cases = [msgpack.packb(value, use_single_float=single) for value in values]
    for value, case, answer in zip(values, cases, describe(formats, cases), strict=True):
        name = case[:40].hex()
        require(answer and answer[:2] == [len(case), case.hex()], f"{name} is written otherwise")
        require(as_json(answer[2], single) == as_json(value, single), f"{name} is read otherwise")
    print(f"ok   msgpack: {len(cases)} values with floats of {32 if single else 64} bits")
    return cases


def damage(random: Random, case: bytes) -> bytes:
    at = random.randrange(min(len(case), random.choice([4, len(case)])))
    rest = random.choice([b"", case[at:], case[at + 1 :]])
    return case[:at] + random.randbytes(random.randrange(2)) + rest


def size_of_first_value(case: bytes) -> int | None:
    unpacker = msgpack.Unpacker()
    unpacker.feed(case)
    try:
        unpacker.skip()
    except (msgpack.OutOfData, ValueError):
        return None
    return int(unpacker.tell())


def check_msgpack(formats: str, random: Random) -> None:
    values = [random_value(random, 2) for _ in range(VALUES)]
    doubles = list(struct.unpack(f"{VALUES}d", random.randbytes(8 * VALUES)))
    long: list[Any] = []
    for size in LONG_SIZES:
        data = random.randbytes(size)
        long += ["x" * size, data, msgpack.ExtType(1, data), list(data)]
        long.append({str(key): None for key in range(size)})
    check_values(formats, values + long + [double + 0.0 for double in doubles], single=False)
    damaged = [damage(random, case) for case in check_values(formats, values, single=True) * 3]
    answers = describe(formats, damaged)
    for case, answer in zip(damaged, answers, strict=True):
        agreed = (answer and answer[0]) == size_of_first_value(case)
        require(agreed, f"the damaged {case[:40].hex()} is judged otherwise")
    print(
        f"ok   msgpack: {len(damaged)} damaged values, of which both refuse {answers.count(None)}"
    )


def check_identities(formats: str, random: Random, folder: Path) -> None:
    for number in range(KEYS):
        der = PKCS8_HEADER + random.randbytes(32)
        # With -text, a dump of the key follows the PEM block.
        text = run("openssl", "pkey", "-inform", "DER", "-text", given=der)
        pem = text[: text.index(b"ED25519 Private-Key")]
        theirs, ours = folder / f"theirs{number}", folder / f"ours{number}"
        theirs.write_bytes(random.choice([pem, text, text.replace(b"\n", b"\r\n")]))
        peer_id = run(formats, theirs, ours).decode()
        public = run("openssl", "pkey", "-in", ours, "-pubout", "-outform", "DER")
        require(peer_id == public[-32:].hex(), f"the key {der.hex()} has another id")
        require(ours.read_bytes() == pem, f"the key {der.hex()} is saved otherwise")
    print(f"ok   openssl: {KEYS} identity files")


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    random = Random(sys.argv[2] if len(sys.argv) == 3 else "1")
    check_msgpack(sys.argv[1], random)
    with tempfile.TemporaryDirectory() as folder:
        check_identities(sys.argv[1], random, Path(folder))


if __name__ == "__main__":
    main()

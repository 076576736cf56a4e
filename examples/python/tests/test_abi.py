"""The package's picture of hive.h is the C compiler's."""

import ctypes
import re
import subprocess
import tempfile
import unittest
from enum import IntEnum

from hive import _c
from support import ROOT

HEADER = re.sub(r"//.*", "", (ROOT / "hive.h").read_text())
PREFIXED = ("Codec", "Type", "Role", "Mode", "Rule", "Operation", "Topology")
C_PREFIXES = {name: f"{name.upper()}_" for name in PREFIXED}
C_PREFIXES |= {"ServerOptimizer": "OPTIMIZER_", "SplitAction": "SPLIT_", "SplitPass": "SPLIT_"}


def subclasses(base):
    return [k for k in vars(_c).values() if isinstance(k, type) and base in k.__bases__]


def c_body(name):
    return re.search(rf"typedef \w+ \{{([^{{}}]*)\}} {name};", HEADER)[1]


class AbiTest(unittest.TestCase):
    def compile(self, source, *flags):
        command = ["cc", f"-I{ROOT}", *flags, "-xc", "-"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        self.assertEqual(result.returncode, 0, result.stderr)

    def assert_in_c(self, claims):
        self.assertGreater(len(claims), 50)
        lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
        self.compile("\n".join(['#include "hive.h"', *lines]), "-fsyntax-only")

    def test_structs_have_the_c_layout(self):
        claims = []
        for struct in subclasses(ctypes.Structure):
            name = struct.__name__
            self.assertEqual(len(struct._fields_), c_body(name).count(";"), name)
            claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
            for field, kind in struct._fields_:
                value = f"(({name} *)0)->{field}"
                is_double = int(kind is ctypes.c_double)
                claims.append(f"offsetof({name}, {field}) == {getattr(struct, field).offset}")
                claims.append(f"sizeof({value}) == {ctypes.sizeof(kind)}")
                claims.append(f"_Generic({value}, double: 1, default: 0) == {is_double}")
        self.assert_in_c(claims)

    def test_constants_have_the_c_values(self):
        names = ("ABI_VERSION", "MAX_DEPTH", "MAX_GRID_AXES", "MAX_VALUE_BYTES")
        claims = [f"HIVE_{name} == {getattr(_c, name)}" for name in names]
        for enum in subclasses(IntEnum):
            c_name = "hive" + re.sub("([A-Z])", r"_\1", enum.__name__).lower()
            self.assertEqual(len(enum), c_body(c_name).count("="), enum)
            for member in enum:
                prefix = "E_" if member < 0 else C_PREFIXES.get(enum.__name__, "")
                name = re.sub(r"BITS_(\d+)", r"\1BIT", member.name)
                claims.append(f"HIVE_{prefix}{name} == {member.value}")
        self.assert_in_c(claims)

    def test_functions_have_the_c_sizes(self):
        claims = []
        for name, kinds in _c._FUNCTIONS.items():
            result, arguments = re.search(
                rf"HIVE_API ([\w\s*]+)\b{name}\((.*?)\);", HEADER, re.S
            ).groups()
            c_kinds = [result] + [re.sub(r"\w+$", "", each) for each in arguments.split(",")]
            for kind, c_kind in zip(kinds, c_kinds, strict=True):
                if kind is None:
                    self.assertEqual(c_kind.strip(), "void")
                else:
                    claims.append(f"sizeof({' '.join(c_kind.split())}) == {ctypes.sizeof(kind)}")
        self.assert_in_c(claims)

    def test_another_abi_version_is_refused(self):
        path = self.enterContext(tempfile.TemporaryDirectory()) + "/other.so"
        self.compile("int hive_abi_version(void) { return 999; }", "-shared", "-fPIC", "-o", path)
        with self.assertRaisesRegex(ImportError, "ABI version 999"):
            _c.load(path)

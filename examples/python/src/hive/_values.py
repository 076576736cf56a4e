"""Plain Python values to MessagePack and back, through the writer and the reader of hive.h."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from . import _c
from ._c import Error, Status, Type, lib
from ._tensors import is_from


@dataclass(frozen=True)
class Ext:
    """A MessagePack extension. Timestamps have the type -1."""

    type: int
    data: bytes

    def __post_init__(self) -> None:
        if not -128 <= self.type <= 127:
            raise ValueError("an extension's type goes from -128 to 127")


def encode(value: object) -> bytes:
    buffer = ctypes.create_string_buffer(_c.MAX_VALUE_BYTES)
    writer = lib.hive_writer_make(buffer, len(buffer))
    _write(writer, value, 0)
    return ctypes.string_at(buffer, writer.size)


def _write(writer: _c.hive_writer, value: object, depth: int) -> None:
    if isinstance(value, list | tuple | Mapping):
        _write_container(writer, value, depth + 1)
    else:
        _write_scalar(writer, value)
    if writer.status != Status.OK:
        raise Error(Status.LIMIT, f"the value is over the limit of {_c.MAX_VALUE_BYTES} bytes")


def _write_container(writer: _c.hive_writer, container: Any, depth: int) -> None:
    if depth > _c.MAX_DEPTH:
        raise Error(Status.LIMIT, f"the value is nested over {_c.MAX_DEPTH} deep")
    if isinstance(container, Mapping):
        lib.hive_write_map(writer, len(container))
        for key, value in container.items():
            _write(writer, key, depth)
            _write(writer, value, depth)
    else:
        lib.hive_write_array(writer, len(container))
        for value in container:
            _write(writer, value, depth)


def _write_scalar(writer: _c.hive_writer, value: object) -> None:
    if value is None:
        lib.hive_write_nil(writer)
    elif isinstance(value, bool) or is_from("numpy", "bool_", value):
        lib.hive_write_bool(writer, bool(value))
    elif isinstance(value, Integral):
        number = int(value)
        if not -(2**63) <= number < 2**64:
            raise ValueError("an integer goes from -2**63 to 2**64 - 1")
        (lib.hive_write_int if number < 0 else lib.hive_write_uint)(writer, number)
    elif isinstance(value, Real):
        lib.hive_write_double(writer, float(value))
    elif isinstance(value, str):
        text = value.encode()
        lib.hive_write_string(writer, text, len(text))
    elif isinstance(value, bytes | bytearray):
        lib.hive_write_binary(writer, bytes(value), len(value))
    elif isinstance(value, Ext):
        lib.hive_write_ext(writer, value.type, value.data, len(value.data))
    else:
        raise TypeError(f"a value of type {type(value).__name__} has no MessagePack form")


def decode(data: bytes) -> Any:
    """The library has checked that `data` is one value, of bounded size and depth."""
    return _read(lib.hive_reader_make(data, len(data)), is_key=False)


def _read(reader: _c.hive_reader, is_key: bool) -> Any:
    kind = lib.hive_read_type(reader)
    if kind == Type.ARRAY:
        items = [_read(reader, is_key) for _ in range(lib.hive_read_array(reader))]
        return tuple(items) if is_key else items
    if kind == Type.MAP:
        count = lib.hive_read_map(reader)
        pairs = [(_read(reader, True), _read(reader, is_key)) for _ in range(count)]
        return tuple(pairs) if is_key else dict(pairs)
    return _read_scalar(reader, kind)


def _read_scalar(reader: _c.hive_reader, kind: int) -> Any:
    match kind:
        case Type.NIL:
            return lib.hive_read_nil(reader)
        case Type.BOOL:
            return lib.hive_read_bool(reader)
        case Type.INT:
            return lib.hive_read_int(reader)
        case Type.UINT:
            return lib.hive_read_uint(reader)
        case Type.FLOAT:
            return lib.hive_read_double(reader)
        case Type.STRING:
            return _c.copy_bytes(lib.hive_read_string(reader)).decode(errors="replace")
        case Type.BINARY:
            return _c.copy_bytes(lib.hive_read_binary(reader))
        case Type.EXT | Type.TIMESTAMP:
            ext_type = ctypes.c_int8()
            data = _c.copy_bytes(lib.hive_read_ext(reader, ext_type))
            return Ext(ext_type.value, data)
    raise Error(Status.FORMAT, "the value is not MessagePack")

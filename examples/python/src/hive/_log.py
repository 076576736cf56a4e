"""Passes the library's log to the logger "hive".

The library logs from its own thread, inside the node, where no Python may run: the garbage
collector could free one of that node's handles. So lines wait in a pipe for the next call.
"""

import ctypes
import logging
import os

from ._c import lib

_LEVELS = {"1": logging.INFO, "2": logging.WARNING}
_PIPE_BYTES = 65536

_logger = logging.getLogger("hive")


def _open_pipe() -> None:
    global _reader, _writer
    _reader, _writer = os.pipe()
    os.set_blocking(_reader, False)
    os.set_blocking(_writer, False)


_reader: int
_writer: int
_open_pipe()
# A child must not take its parent's lines.
os.register_at_fork(after_in_child=_open_pipe)


def config_fields() -> dict[str, int | None]:
    """For a hive_config."""
    return {"log": ctypes.cast(lib.hive_python_log, ctypes.c_void_p).value, "log_user": _writer}


def flush() -> None:
    try:
        lines = os.read(_reader, _PIPE_BYTES)
    except BlockingIOError:
        return
    for line in lines.decode(errors="replace").splitlines():
        _logger.log(_LEVELS.get(line[0], logging.WARNING), "%s", line[1:])

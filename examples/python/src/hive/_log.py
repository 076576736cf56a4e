"""Passes the library's log to the logger "hive".

The library logs from its own thread, inside the node, where no Python may run: the garbage
collector could free one of that node's handles. So lines wait in a pipe, for the next call of the
package, or for a thread if no call comes.
"""

import ctypes
import functools
import logging
import os
import select
import threading
import time

from ._c import lib

_LEVELS = {"0": logging.DEBUG, "1": logging.INFO, "2": logging.WARNING}
_PIPE_BYTES = 65536
# A line that a call causes should come out of that call, in order with the caller's own lines.
_GRACE_SECONDS = 0.2

logger = logging.getLogger("hive")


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
    """For a hive_config. Debug lines could crowd out warnings, so they need to be asked for."""
    _start_thread(os.getpid())
    log = lib.hive_python_log_all if logger.isEnabledFor(logging.DEBUG) else lib.hive_python_log
    return {"log": ctypes.cast(log, ctypes.c_void_p).value, "log_user": _writer}


def flush() -> None:
    try:
        lines = os.read(_reader, _PIPE_BYTES)
    except BlockingIOError:
        return
    for line in lines.decode(errors="replace").splitlines():
        logger.log(_LEVELS.get(line[0], logging.WARNING), "%s", line[1:])


@functools.cache
def _start_thread(_process: int) -> None:
    threading.Thread(target=_flush_forever, name="hive log", daemon=True).start()


def _flush_forever() -> None:
    poller = select.poll()
    poller.register(_reader, select.POLLIN)
    while poller.poll():
        time.sleep(_GRACE_SECONDS)
        flush()

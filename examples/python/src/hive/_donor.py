"""The side of a download that gives."""

from . import _c
from ._bundles import Outgoing
from ._c import Error, Status, lib
from ._handles import Handle
from ._node import Node, Op, read_nothing
from ._tensors import Tensors


class Donor(Handle):
    """Offers a state under a name, for Node.download. It holds no copy until somebody asks."""

    def __init__(self, node: Node, name: str) -> None:
        error = _c.hive_error()
        self._node = node
        with node._use() as pointer:
            donor = lib.hive_donor_open(pointer, _c.c_string("name", name), error)
            if not donor:
                raise _c.failure(error)
            super().__init__(node._lock, donor, lib.hive_donor_close)

    def set(self, *, sharing: bool = True, priority: float = 0.0) -> None:
        """Downloads prefer the highest priority, such as the latest step."""
        with self._node._use(), self._use() as donor:
            if lib.hive_donor_set(donor, sharing, priority) != Status.OK:
                raise Error(Status.INVALID, f"the priority must be finite, and is {priority}")

    def wait(self) -> None:
        """Returns when a peer is waiting for give()."""
        with self._use() as donor:
            op: Op[None] = self._node._start(lambda _: lib.hive_donor_next(donor), read_nothing)
        op._finish()

    def give(self, value: object = None, tensors: Tensors = ()) -> None:
        """Copies the state for all who wait. If nobody does, it copies nothing."""
        state = Outgoing(value, tensors)
        error = _c.hive_error()
        with self._node._use(), self._use() as donor:
            status = lib.hive_donor_give(donor, state.bundle, error)
        if status != Status.OK:
            raise _c.failure(error) from state.borrowed.take_failure()

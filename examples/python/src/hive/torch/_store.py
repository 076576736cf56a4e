"""A store for torch.distributed whose keys are records of the DHT."""

import threading
import time
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from .._node import Node

_LIFETIME_MS = 7 * 24 * 3600 * 1000
_LONGEST_PAUSE_SECONDS = 0.5


class Store(dist.Store):  # type: ignore[misc]
    """For ranks that can't dial a master. A process group with this store uses its node.

    Keys last a week, so a program that sets its own needs a new `run` each time.
    """

    def __init__(self, node: Node, run: str) -> None:
        super().__init__()
        self.node = node
        self.run = run
        self._added: dict[str, int] = {}
        self._adding = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else bytes(value)
        self.node.put(self._name(key), data, lifetime_ms=_LIFETIME_MS)

    def get(self, key: str) -> bytes:
        return self._await(key, time.monotonic() + self.timeout.total_seconds())

    def add(self, key: str, amount: int) -> int:
        """Each node keeps its own sum, so none is lost. Two that add at once may see one total."""
        with self._adding:
            own = self._added.get(key, 0) + amount
            self.node.put(self._name(key), own, owned=True, lifetime_ms=_LIFETIME_MS)
            self._added[key] = own
        return int(self.get(key))

    def check(self, keys: list[str]) -> bool:
        return all(self._find(key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout).total_seconds()
        for key in keys:
            self._await(key, deadline)

    def delete_key(self, key: str) -> bool:
        """Of a counter, it deletes only what this node has added."""
        existed = self.check([key])
        self.node.delete(self._name(key))
        if self._added.pop(key, None) is not None:
            self.node.delete(self._name(key), owned=True)
        return existed

    def compare_set(self, *_: object) -> NoReturn:
        raise NotImplementedError(
            "hive.torch.Store has no compare_set: no record changes atomically"
        )

    def num_keys(self) -> NoReturn:
        raise NotImplementedError("hive.torch.Store has no num_keys: keys can't be listed")

    # As torch's C++ calls them.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _name(self, key: str) -> str:
        return f"{self.run}/store/{key}"

    def _find(self, key: str) -> bytes | None:
        values = [record.value for record in self.node.records(self._name(key))]
        plain = next((value for value in values if isinstance(value, bytes)), None)
        sums = [value for value in values if isinstance(value, int)]
        return str(int(plain or 0) + sum(sums)).encode() if sums else plain

    def _await(self, key: str, deadline: float) -> bytes:
        pause = 0.01
        while (value := self._find(key)) is None:
            if time.monotonic() >= deadline:
                raise dist.DistStoreError(f"nobody has set {key!r} in the run {self.run!r}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return value

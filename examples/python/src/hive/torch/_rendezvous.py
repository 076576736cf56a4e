"""Opens a node for each rank of a process group, through the store that torch hands over."""

import os
import secrets
import time
from typing import Any

import torch.distributed as dist

from .._launch import is_loopback, is_one_machine, join_address, own_secret, stated_port
from .._node import Node

_PAUSE_SECONDS = 0.005


def innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def open_node(store: Any, rank: int, size: int, **options: Any) -> Node:
    """Rank 0 is the swarm's seed. With no HIVE_SECRET, it draws one for the others to read."""
    master = getattr(innermost(store), "host", "")
    store = _fresh_keys(store, rank, size)
    is_local = is_loopback(master) or is_one_machine(os.environ)
    store.set(f"is local/{rank}", str(int(is_local)))
    all_local = all(store.get(f"is local/{other}") == b"1" for other in range(size))
    host = "127.0.0.1" if all_local else "0.0.0.0"
    secret = own_secret(os.environ)
    if rank == 0:
        drawn = "" if secret else secrets.token_hex(32)
        listen = join_address(host, stated_port(os.environ))
        node = Node(**{"listen": listen, "secret": secret or drawn, **options})
        store.set("seed", f"{node.address} {drawn}")
        return node
    address, drawn = store.get("seed").decode().split(" ")
    if bool(secret) == bool(drawn):
        here, there = ("is", "isn't") if secret else ("isn't", "is")
        raise ValueError(f"HIVE_SECRET {here} set on rank {rank}, but {there} on rank 0")
    peers = [address]
    if master and not all_local:  # rank 0 may know itself only by an address behind a NAT
        peers.append(join_address(master, int(address.rpartition(":")[2])))
    fields = {"listen": join_address(host, 0), "secret": secret or drawn, "peers": ",".join(peers)}
    return Node(**{**fields, **options})


def _fresh_keys(store: Any, rank: int, size: int) -> Any:
    """torchrun's store outlives its workers, whose counts of restarts may differ.

    So rank 0 draws a prefix, and each other rank asks for it under a key that it has drawn.
    """
    drawn = f"hive/{secrets.token_hex(16)}"
    if rank == 0:
        _give_prefix(store, drawn, size)
        return dist.PrefixStore(drawn, store)
    store.set(f"hive/asks/{rank}", drawn)
    prefix = store.get(drawn).decode()
    store.set(f"{prefix}/heard/{rank}", "")
    return dist.PrefixStore(prefix, store)


def _give_prefix(store: Any, prefix: str, size: int) -> None:
    deadline = time.monotonic() + store.timeout.total_seconds()
    for rank in range(1, size):
        while not store.check([f"{prefix}/heard/{rank}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {rank} has not come within {store.timeout}")
            store.set(store.get(f"hive/asks/{rank}").decode(), prefix)
            time.sleep(_PAUSE_SECONDS)

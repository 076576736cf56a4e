"""Combines models that this process holds, with no node."""

import ctypes
from collections.abc import Iterable, Sequence

from . import _c
from ._c import Aggregator, Rule, Status, lib
from ._tensors import Borrowed, Tensors, for_averaging, on_host

_MEAN = Aggregator(Rule.MEAN)


def aggregate(
    models: Iterable[Tensors],
    out: Tensors,
    aggregator: Aggregator = _MEAN,
    weights: Sequence[float] | None = None,
) -> None:
    """Writes the aggregate of the models to `out`, which may be one of them. Any rule will do.

    Each is one tensor, an iterable, or a dict by name, whose integers and booleans are left out.
    `out` must be contiguous and on the CPU. After an error it is untouched.
    """
    borrowed = [Borrowed(on_host(for_averaging(model))) for model in models]
    if weights is not None and len(weights) != len(borrowed):
        raise ValueError(f"there are {len(weights)} weights for {len(borrowed)} models")
    result = Borrowed(for_averaging(out))
    rule = _c.fill_aggregator(_c.hive_aggregator(), aggregator)
    lists = (_c.hive_tensors * len(borrowed))(*[model.list for model in borrowed])
    c_weights = None if weights is None else (ctypes.c_double * len(weights))(*weights)
    error = _c.hive_error()
    if lib.hive_aggregate(rule, lists, c_weights, len(lists), result.list, error) != Status.OK:
        raise _c.failure(error)

"""Find peers, average tensors and train one model. `hive.torch` has the parts for PyTorch.

Options have the names, units and defaults of the fields in hive.h, which documents them.
"""

from ._aggregate import aggregate
from ._averager import Averager, AveragerOptions, CollectiveOptions, Member, Round
from ._bundles import Bundle
from ._c import (
    Action,
    Aggregator,
    Codec,
    Error,
    Mode,
    Operation,
    Role,
    Rule,
    ServerOptimizer,
    Status,
    Topology,
)
from ._donor import Donor
from ._node import CallOptions, DownloadOptions, Node, NodeOptions, Op, Record
from ._progress import OpProgress, PeerProgress, RunProgress
from ._service import Request, Service, ServiceOptions
from ._trainer import Advice, Trainer, TrainerOptions
from ._values import Ext

__all__ = [
    "Action",
    "Advice",
    "Aggregator",
    "Averager",
    "AveragerOptions",
    "Bundle",
    "CallOptions",
    "Codec",
    "CollectiveOptions",
    "Donor",
    "DownloadOptions",
    "Error",
    "Ext",
    "Member",
    "Mode",
    "Node",
    "NodeOptions",
    "Op",
    "OpProgress",
    "Operation",
    "PeerProgress",
    "Record",
    "Request",
    "Role",
    "Round",
    "Rule",
    "RunProgress",
    "ServerOptimizer",
    "Service",
    "ServiceOptions",
    "Status",
    "Topology",
    "Trainer",
    "TrainerOptions",
    "aggregate",
]

"""Find peers, average tensors and train one model. `hive.torch` has the parts for PyTorch.

Options have the names, units and defaults of the fields in hive.h, which documents them.
"""

from ._averager import Averager, AveragerOptions, Member, Round
from ._c import Action, Aggregator, Codec, Error, Mode, Role, Rule, Status
from ._node import Node, NodeOptions, Op, Record
from ._trainer import Advice, Trainer, TrainerOptions
from ._values import Ext

__all__ = [
    "Action",
    "Advice",
    "Aggregator",
    "Averager",
    "AveragerOptions",
    "Codec",
    "Error",
    "Ext",
    "Member",
    "Mode",
    "Node",
    "NodeOptions",
    "Op",
    "Record",
    "Role",
    "Round",
    "Rule",
    "Status",
    "Trainer",
    "TrainerOptions",
]

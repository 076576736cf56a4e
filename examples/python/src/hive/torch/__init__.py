"""Collaborative, federated and split training, remote experts, and a torch.distributed backend.

Importing this registers the backend under the name "hive".
"""

from ._backend import register as _register_backend
from ._expert_host import ExpertHost, ExpertHostOptions
from ._federation import Federation, FederationOptions, FederationReport
from ._hook import HookState, average_hook
from ._optimizer import Optimizer
from ._remote_experts import MixtureOptions, MixtureReport, RemoteExperts
from ._sampler import Sampler
from ._server import Instruction, Server, ServerOptions, ServerReport, Worker, WorkerOptions
from ._split import SplitMetrics, SplitReport
from ._split_client import SplitClient, SplitClientOptions
from ._split_server import SplitServer, SplitServerOptions
from ._store import Store

__all__ = [
    "ExpertHost",
    "ExpertHostOptions",
    "Federation",
    "FederationOptions",
    "FederationReport",
    "HookState",
    "Instruction",
    "MixtureOptions",
    "MixtureReport",
    "Optimizer",
    "RemoteExperts",
    "Sampler",
    "Server",
    "ServerOptions",
    "ServerReport",
    "SplitClient",
    "SplitClientOptions",
    "SplitMetrics",
    "SplitReport",
    "SplitServer",
    "SplitServerOptions",
    "Store",
    "Worker",
    "WorkerOptions",
    "average_hook",
]

_register_backend()

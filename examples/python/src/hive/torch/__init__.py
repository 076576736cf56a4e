"""An optimizer, a sampler, a hook for DistributedDataParallel, and a backend for torch.distributed.

Importing this registers the backend under the name "hive".
"""

from ._backend import register as _register_backend
from ._hook import HookState, average_hook
from ._optimizer import Optimizer
from ._sampler import Sampler
from ._store import Store

__all__ = ["HookState", "Optimizer", "Sampler", "Store", "average_hook"]

_register_backend()

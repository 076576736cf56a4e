"""An optimizer, a sampler for DataLoader, and a communication hook for DistributedDataParallel."""

from ._hook import HookState, average_hook
from ._optimizer import Optimizer
from ._sampler import Sampler

__all__ = ["HookState", "Optimizer", "Sampler", "average_hook"]

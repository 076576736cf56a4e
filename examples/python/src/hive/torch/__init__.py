"""An optimizer wrapper, and a communication hook for DistributedDataParallel."""

from ._hook import HookState, average_hook
from ._optimizer import Optimizer

__all__ = ["HookState", "Optimizer", "average_hook"]

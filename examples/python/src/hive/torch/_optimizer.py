"""An optimizer that takes its steps together with the other peers of a run."""

import operator
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NoReturn, Self, Unpack, overload

import torch

from .. import _c
from .._c import Action
from .._node import Node
from .._trainer import Advice, Metrics, TrainerOptions, check_samples
from ._inner import Inner
from ._model import Model
from ._peer import Peer
from ._settings import Settings
from ._site import Site
from ._state import Objects, State


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Makes torch optimizers take their steps together with the other peers of a run.

    It returns once this peer has the run's model and may compute. Beside the trainer's options:

    batch_size     the samples that a bare step() reports
    scheduler      makes a scheduler for each inner optimizer, which then follows the global step
    schedule       or else, maps the global step to a factor for the learning rates
    state          more objects with a state_dict, which joiners and files get
    max_grad_norm  clips the gradient that the inner optimizers see
    process_group  its ranks, under their own DistributedDataParallel, act as one peer. All make
                   the same calls, and only the first needs a node
    """

    def __init__(
        self,
        node: Node | None,
        run: str,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Iterable[torch.optim.Optimizer],
        *,
        batch_size: int | None = None,
        scheduler: Callable[[Any], Any] | None = None,
        schedule: Callable[[int], float] | None = None,
        state: Objects = (),
        max_grad_norm: float | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[TrainerOptions],
    ) -> None:
        _c.check_options(options, TrainerOptions)
        if batch_size is not None and not 1 <= batch_size <= 2**48:
            raise ValueError(f"batch_size goes from 1 to 2**48, not {batch_size}")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm is above 0, not {max_grad_norm}")
        self._batch_size = batch_size
        self._held_samples = 0  # of batches that Accelerate is still adding up
        self._inner = inner = Inner(optimizer)
        if not inner.parameters:
            raise ValueError("the optimizer has no parameter that requires a gradient")
        # The base's __init__ would make groups of its own. This sets up only its hooks.
        super().__setstate__({})
        tensors = Model(model, inner.parameters, options.get("checkpoint"))
        self._settings = Settings(inner, schedule, scheduler)
        options.setdefault("trained", inner.has_stepped)
        self._peer = Peer(
            node,
            run,
            options,
            model=tensors,
            inner=inner,
            settings=self._settings,
            state=State(inner, tensors.trained, self._settings, state),
            site=Site(process_group, inner.parameters[0].device),
            max_grad_norm=max_grad_norm,
        )
        super().zero_grad(set_to_none=True)
        self._peer.batch.make_blank()
        self._peer.open()

    # -- The run --

    @property
    def advice(self) -> Advice:
        """The trainer's last answer, with the global `step` and a `seed` for the next batch."""
        return self._peer.advice

    @property
    def done(self) -> bool:
        """Whether the run has reached `steps`, or finish() has returned."""
        return self.advice.action == Action.DONE

    @property
    def schedulers(self) -> list[Any]:
        """What `scheduler` has made, one for each inner optimizer."""
        return self._settings.schedulers

    @overload
    def step(self, samples: int | None = None, *, metrics: Metrics | None = None) -> Advice: ...

    @overload
    def step(self, samples: Callable[[], Any], /) -> Any: ...

    @overload
    def step(
        self,
        samples: int | None = None,
        *,
        closure: Callable[[], Any] | None,
        metrics: Metrics | None = None,
    ) -> Any: ...

    def step(
        self,
        samples: Any = None,
        *,
        closure: Callable[[], Any] | None = None,
        metrics: Metrics | None = None,
    ) -> Any:
        """Reports the mean gradient of a batch, and runs the inner optimizers if a step is due.

        Returns the advice; or, as in torch, the loss of a closure, which is called once.
        `metrics` come back in the advice as the swarm's means; of a process_group, only the first
        rank's count.
        """
        if callable(samples):
            samples, closure = None, samples
        samples = self._batch_size if samples is None else samples
        if samples is None:
            raise TypeError("step() needs the batch's size, or the optimizer's option batch_size")
        samples = operator.index(samples)
        check_samples(samples)
        self._peer.set_metrics(metrics or {})
        with torch.enable_grad():
            loss = closure() if closure else None
        self._held_samples += samples
        if not self._inner.accumulating:
            samples, self._held_samples = self._held_samples, 0
            if samples > 0:
                self._inner.unscale()
            self._peer.step(samples)
        return loss if closure else self.advice

    def finish(self) -> None:
        """Follows the others' steps until all have finished. Then all hold the same model."""
        self._peer.finish()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, which the option `checkpoint` resumes from.

        Of the ranks of a process_group, only the first writes.
        """
        self._peer.save(path)

    def close(self) -> None:
        """Leaves the run, and the others go on at once."""
        self._peer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # -- What any torch optimizer has --

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The inner optimizers' own."""
        return self._inner.groups

    @property
    def state(self) -> MutableMapping[Any, Any]:
        """The inner optimizers' own."""
        states = [each.state for each in self._inner.optimizers]
        # A defaultdict would answer for the optimizers after it.
        return states[0] if len(states) == 1 else ChainMap(*map(dict, states))

    @property
    def defaults(self) -> dict[str, Any]:
        """Those of the first inner optimizer."""
        return dict(self._inner.optimizers[0].defaults)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """By default it leaves zeros, which count as no gradient, as torch's None does."""
        if not self._inner.accumulating:
            super().zero_grad(bool(set_to_none))
            if set_to_none is None:
                self._peer.batch.make_blank()

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        """Always raises, since all peers of a run train the same parameters."""
        raise RuntimeError("a parameter can't be added during a run: that needs a new run")

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizers', as if they were one, with a key for the schedulers'."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = self._inner.state_dict()
        if self.schedulers:
            saved["schedulers"] = [each.state_dict() for each in self.schedulers]
        for hook in self._optimizer_state_dict_post_hooks.values():
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Changes only this peer's state, and leaves the global step as it is."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        schedulers = saved.pop("schedulers", [])
        self._inner.load_state_dict(saved)
        for scheduler, state in zip(self.schedulers, schedulers, strict=False):
            scheduler.load_state_dict(state)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a hive.torch.Optimizer can't be copied or pickled, but its state_dict can")

"""Runs the trainer's loop for a model, and does what its answers ask."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import SupportsFloat

import torch

from .._c import Action, Error, Mode
from .._node import Node
from .._trainer import Advice, Metrics, Trainer, TrainerOptions
from ._batch import Batch
from ._gradients import LocalGradients, MeanGradients
from ._inner import Inner
from ._model import Model
from ._settings import Settings
from ._signals import HeldSignals
from ._site import Site
from ._state import State


def _plain_number(value: SupportsFloat) -> float:
    """torch warns if a tensor that requires a gradient is converted."""
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


class Peer:
    """Signal handlers run only while the model, the state and the trainer's step agree."""

    advice: Advice

    def __init__(
        self,
        node: Node | None,
        run: str,
        options: TrainerOptions,
        *,
        model: Model,
        inner: Inner,
        settings: Settings,
        state: State,
        site: Site,
        max_grad_norm: float | None,
    ) -> None:
        self._node = node
        self._run = run
        self._options = options
        self._model = model
        self._inner = inner
        self._settings = settings
        self._state = state
        self._site = site
        self._max_grad_norm = max_grad_norm
        self._local = options.get("mode") not in (None, Mode.GRADIENTS)
        self.batch = Batch(list(model.trained.values()))
        self._gradients = (
            LocalGradients(self.batch, bool(options.get("average_gradients")))
            if self._local
            else MeanGradients(self.batch, bool(options.get("overlap")))
        )
        self._opened: Trainer | None = None
        self._metadata: object = None  # as this peer last gave it to the trainer
        self._step = 0  # of the trainer's last answer
        self._has_reported = False
        self._has_warned = False
        self._unanswered = False  # a wait for the trainer has ended with an exception
        self._torn = False  # the trainer's step may not be that of the tensors

    @property
    def _trainer(self) -> Trainer:
        assert self._opened, "only the first rank has a trainer"
        return self._opened

    # -- What the optimizer calls --

    def open(self) -> None:
        try:
            with HeldSignals() as signals:
                self._start(self._options, signals)
        except BaseException:
            self.close()
            raise

    def set_metrics(self, metrics: Metrics) -> None:
        if self._site.leads:
            plain = {name: _plain_number(value) for name, value in metrics.items()}
            self._trainer._set_metrics(plain)

    def step(self, samples: int) -> None:
        self._check()
        with HeldSignals() as signals:
            self._settings.guard_rates(self.advice.step)
            samples, restarts = self._site.add_up(samples, self._notice_edits())
            if restarts:
                samples = samples if self._restart(signals) else 0
            if self._unanswered or self.advice.action == Action.DONE:
                samples = 0
            if samples > 0 and self._site.leads:
                self._take_batch(samples)
            elif samples > 0 and self._local:
                self._gradients.add(samples, 0)
            self._has_reported |= samples > 0
            self._advance(samples, signals)

    def finish(self) -> None:
        self._check()
        with HeldSignals() as signals:
            self._settings.guard_rates(self.advice.step)
            if self._site.add_up(self._notice_edits())[0]:
                self._restart(signals)
            self._site.lead(lambda: self._trainer.finish())
            self._advance(0, signals)
            while self.advice.action != Action.DONE:
                self._advance(0, signals)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._check_whole()
        if self._site.leads:
            with HeldSignals():
                self._model.check_places()
                self._collect()
                self._trainer.save(path)

    def close(self) -> None:
        self.batch.close()
        self._leave()

    def _leave(self) -> None:
        if self._opened:
            self._opened.close()

    # -- Starting --

    def _start(self, options: TrainerOptions, signals: HeldSignals) -> None:
        self._state.collect()
        self._install(self._site.lead(partial(self._open_trainer, options)), from_file=True)
        self._advance(0, signals)

    def _open_trainer(self, options: TrainerOptions) -> object:
        """Returns the checkpoint's metadata."""
        if self._node is None:
            raise TypeError("node may be None only on the later ranks of process_group")
        self._opened = Trainer(
            self._node,
            self._run,
            self._model.trained,
            self._gradients.results,
            optimizer_state=self._state.tensors,
            buffers=self._model.buffers,
            frozen=self._model.frozen,
            gradient_means=self._gradients.means,
            **options,
        )
        return self._opened._get_metadata()

    def _restart(self, signals: HeldSignals) -> bool:
        """Makes the weights that the user has loaded a start. False if the run's replace them."""
        self._leave()
        self._start(self._options | {"trained": True, "checkpoint": None}, signals)
        return self.advice.action == Action.GO_ON and self.advice.step == 0

    # -- Checks --

    def _check_whole(self) -> None:
        if self._torn:
            raise RuntimeError(
                "the optimizer's step is under way or was cut short, so the model may hold half "
                "of it: resume from a checkpoint, or from the other peers"
            )

    def _check(self) -> None:
        self._check_whole()
        self._model.check_places()
        if set(self._inner.parameters) != set(self._model.trained.values()):
            raise RuntimeError("a parameter was frozen, unfrozen or added: that needs a new run")

    def _notice_edits(self) -> bool:
        """True if the user has changed the weights before any training."""
        edits = self._model.find_edits()
        if not edits or self.advice.action == Action.DONE:
            return False
        if self.advice.step == 0 and not self._has_reported:
            return True
        for name in edits:
            if name in self._model.frozen:
                raise RuntimeError(
                    f"{name!r} is frozen, and was loaded or edited during the run, which other "
                    "peers would never learn of: do that before wrapping, or in the inner "
                    "optimizer's post hook"
                )
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("hive").warning(
                "%r was loaded or edited during the run. That lasts only if all peers do the same "
                "at the same step: otherwise the run goes on with one model for all",
                edits[0],
            )
        return False

    # -- The loop --

    def _take_batch(self, samples: int) -> None:
        if not self._gradients.add(samples, self.advice.accumulated):
            self._trainer.skip()

    def _advance(self, samples: int, signals: HeldSignals) -> None:
        skipped = refused = False
        try:
            while True:
                advice = self._ask(samples, signals)
                samples = 0
                skipped |= advice.skipped
                refused |= advice.refused
                if advice.action != Action.APPLY:
                    break
                self._apply(advice.step)
                # The next wait may end with an exception.
                step = advice.step + (not self._local)
                self.advice = replace(advice, action=Action.GO_ON, step=step)
        finally:
            self._model.note_versions()
            if self._torn:
                self.close()  # or a joiner would be given half of a step
        seed = self._site.own_seed(advice.seed)
        self.advice = replace(advice, seed=seed, skipped=skipped, refused=refused)
        self._unanswered = False
        self._settings.follow(advice.step)

    def _ask(self, samples: int, signals: HeldSignals) -> Advice:
        """Every rank goes round this loop, so that none waits for long in one collective."""
        self._collect()
        self._unanswered = True
        while True:
            self._torn = True
            try:
                answer = self._site.lead(partial(self._poll, samples))
            except Error:
                self._torn = False
                self._settle()
                raise
            if answer:
                self._take_answer(*answer)
                self._torn = answer[0].action == Action.APPLY
                return answer[0]
            self._torn = False
            self._wait(signals)

    def _wait(self, signals: HeldSignals) -> None:
        try:
            if self._node and self._site.leads:
                self._node._sleep()
        except BaseException:  # such as a second Ctrl-C
            self._settle()
            raise
        if signals.waiting:
            self._settle()
            signals.deliver()

    def _poll(self, samples: int) -> tuple[Advice, object] | None:
        advice = self._trainer._poll(samples)
        return (advice, self._trainer._get_metadata()) if advice else None

    def _settle(self) -> None:
        """Before the user's code runs with no answer, since the trainer may have loaded a state."""
        if self._site.leads:
            with suppress(Error):  # it was closed, and has loaded nothing
                self._state.install(self._trainer._get_metadata())

    def _take_answer(self, advice: Advice, metadata: object) -> None:
        if advice.action in (Action.LOADED, Action.DONE):
            self._install(metadata)
        elif advice.action == Action.APPLY or metadata != self._metadata:
            # A load that comes just before a step is announced only after it.
            self._state.install(metadata)
        # A round may have changed these. A step of gradients shows in `step` once it is applied.
        if advice.step != self._step if self._local else advice.action == Action.APPLY:
            model = self._model
            self._site.share([*model.trained.values(), *model.buffers.values()])
            self._site.share(self._gradients.results)
        self._step = advice.step

    def _install(self, metadata: object, from_file: bool = False) -> None:
        """Gives all that the trainer may have loaded to its owners, on every rank."""
        model = self._model
        for tensors in (model.trained, model.frozen, model.buffers, self._state.tensors):
            self._site.share(tensors.values())
        self._state.install(metadata, from_file)
        model.note_values()

    def _collect(self) -> None:
        metadata = self._state.collect()
        if self._site.leads and metadata != self._trainer._get_metadata():
            self._trainer._set_metadata(metadata)
        self._metadata = metadata

    def _apply(self, step: int) -> None:
        self._settings.prepare(step)
        with self._gradients.for_step():
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._model.trained.values(), self._max_grad_norm)
            for optimizer in self._inner.optimizers:
                optimizer.step()
        self._settings.follow(step if self._local else step + 1)
        self._settings.forget_rates()
        self._torn = False

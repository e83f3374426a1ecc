"""The blocking façade over a trainer and its node."""

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, ClassVar, Self

from gradientmail.adapters import adapt
from gradientmail.algorithms import DiLoCo
from gradientmail.algorithms.auto import Auto
from gradientmail.backends import Backend
from gradientmail.errors import ConfigurationError, FinishedError, GradientMailError, StalledError
from gradientmail.events import Event
from gradientmail.learner import tenancy
from gradientmail.learner.arguments import (
    LEARNER_ID_VARIABLE,
    check_loss,
    make_setup,
    optimizers_of,
    sample_count,
)
from gradientmail.learner.background import drive
from gradientmail.learner.commit import Commit, StoredCommit
from gradientmail.learner.outlook import Outlook
from gradientmail.learner.signals import SignalGuard
from gradientmail.learner.stay import Stay
from gradientmail.limits import MAX_SAMPLES
from gradientmail.mailbox import Location
from gradientmail.preflight import Preflight
from gradientmail.protocol.state import Progress
from gradientmail.runtime.follow.replicas import round_held
from gradientmail.runtime.train.model import Model
from gradientmail.runtime.train.trainer import Trainer
from gradientmail.settings import Budget, Options, positive, whole


class Learner:
    """Trains in a run, but never closes rounds, and joins only at ``start()``.

    Most programs want ``Session``, which documents the arguments. One thread at a time may use it.
    """

    _may_close_rounds: ClassVar[bool] = False

    def __init__(
        self,
        adapter: object,
        *,
        mailbox: Location | None = None,
        algorithm: Auto | DiLoCo | None = None,
        learner_id: str | None = None,
        on_event: Callable[[Event], None] | None = None,
        backend: Backend | str = "numpy",
        poll_interval: float | None = None,
        options: Options | None = None,
        preflight: Preflight | None = None,
        on_weights_changed: Callable[[], object] | None = None,
        budget: Budget | None = None,
        optimizer: object = None,
    ) -> None:
        if on_weights_changed is not None and not callable(on_weights_changed):
            raise ConfigurationError(
                f"on_weights_changed must be a function, not {on_weights_changed!r}."
            )
        self._on_weights_changed = on_weights_changed
        self._adapter = adapt(adapter)
        if learner_id is None:
            learner_id = os.environ.get(LEARNER_ID_VARIABLE) or None
        self._optimizers = optimizers_of(optimizer, learner_id)
        self._setup = make_setup(
            mailbox,
            algorithm,
            learner_id,
            backend,
            poll_interval,
            on_event,
            options,
            preflight,
            budget,
        )
        if not self._may_close_rounds:
            options = dataclasses.replace(self._setup.options, closes_rounds=False)
            self._setup = dataclasses.replace(self._setup, options=options)
        self._signals = SignalGuard()
        self._trainer: Trainer | None = None
        # These stand in for the trainer inside committed(), and after closing.
        self._outlook = Outlook()
        self._last_commit: Commit | None = None
        self._thread = threading.get_ident()
        self._evaluating = False
        self._unavailable = "has not started. Call start() first"

    @property
    def learner_id(self) -> str:
        """This learner's name in the run."""
        return self._setup.learner

    @property
    def algorithm(self) -> DiLoCo:
        """The run's settings."""
        if changed := self._look().changed:
            return changed
        if isinstance(self._setup.algorithm, DiLoCo):
            return self._setup.algorithm
        return self._joined().node.log.algorithm

    @property
    def progress(self) -> Progress:
        """The rounds, steps and samples that the run has committed, as far as this node knows."""
        return self._trainer.node.log.state.progress if self._trainer else self._outlook.progress

    @property
    def finished(self) -> bool:
        """Whether the run was stopped, or has spent its budget. End the loop then, and close."""
        return self._trainer.finish.reached if self._trainer else self._outlook.finished

    @property
    def share_done(self) -> float:
        """How much of the budget all learners have used, from 0 to 1, for a schedule.

        It includes an estimate of the work that is not committed yet, so it may step back a little.
        Without a budget it is 0.
        """
        return self._trainer.finish.share_done() if self._trainer else self._outlook.share_done

    @property
    def seed(self) -> int:
        """A number below 2**31 to shuffle the data with. Each learner and restart gets its own."""
        if not hasattr(self, "_stay"):
            self._joined()
        return self._stay.seed

    def start(self) -> None:
        """Join the run, or found it, and copy its newest commit into the model."""
        if self._trainer is not None:
            return
        model = Model(self._adapter)
        optimizers = self._adapter.adapt_optimizers(self._optimizers) if self._optimizers else None
        self._stay = Stay(self._setup, model, optimizers, self._signals, self._on_weights_changed)
        self._trainer = self._stay.trainer
        if not isinstance(self._setup.algorithm, DiLoCo):
            algorithm = self._trainer.node.log.algorithm
            self._setup = dataclasses.replace(self._setup, algorithm=algorithm)
        self._last_commit = None
        tenancy.move_in(self, model)

    def step(self, samples: int = 1, loss: Any = None) -> None:
        """Report one optimizer step. Call it after the step, when the weights may change.

        Args:
            samples: The examples or tokens in the step, which weigh this learner's work.
            loss: One number, for the run's records. Reading it is left to the background.
        """
        trainer = self._trainer or self._joined()
        if type(samples) is not int or not 0 <= samples <= MAX_SAMPLES:
            samples = sample_count(samples)
        if loss is not None and type(loss) is not float:
            check_loss(loss)
        if self._signals.terminated:
            self._signals.exit_if_terminated()
        if trainer.count(samples, loss):
            self._thread = threading.get_ident()
            drive(self._joined().sync())
            if self._stay.saver:
                self._stay.saver.save_if_due()
        if self._setup.escaped:
            self._setup.raise_what_escaped()
        if self._signals.postponed:
            self._signals.deliver()

    @property
    def due(self) -> bool:
        """Whether the next ``step()`` is already known to have work to do. See ``count``."""
        return self._joined().due

    def count(self, steps: int, samples: int) -> None:
        """Report work without touching the model. What is due waits for the next ``step()``.

        This is for a model that spans processes, which must agree on the steps that touch it.
        """
        self._joined().credit(whole("steps", steps, 0), sample_count(samples))

    def wait_for(self, learners: int, timeout: float = 600.0) -> None:
        """Block until so many learners, this one included, are in the run.

        Raises:
            StalledError: ``timeout`` seconds passed first. The session can still be used.
        """
        wanted, seconds = whole("learners", learners, 1), positive("timeout", timeout)
        found = drive(self._joined().wait_for(wanted, seconds))
        if found < wanted:
            raise StalledError(
                f"After {seconds:g} s, {found} of {wanted} learners are in"
                f" {self._setup.mailbox.url}. Check that the others use the same location."
            )

    @contextlib.contextmanager
    def committed(self) -> Iterator[Commit]:
        """Inside the block the model holds the committed weights, to evaluate or save them.

        ::

            with session.committed() as commit:
                commit.report({"loss": evaluate(model)}, lowest="loss")

        After ``close()`` it leaves the model alone, and gives the commit that was copied into it.
        """
        if self._trainer is None and self._last_commit is not None:
            yield self._last_commit
            return
        trainer = self._joined()
        node = trainer.node
        replicas = drive(trainer.host.call(node.replicas.level()))
        run = node.member.run
        commit = StoredCommit(run, round_held(run, replicas), self.learner_id, replicas)
        self._trainer, self._unavailable = None, "is inside a committed() block"
        self._outlook = Outlook.of(trainer)
        self._evaluating = True
        try:
            with trainer.holding(replicas):
                yield commit
        finally:
            commit.release()
            self._trainer, self._evaluating = trainer, False

    def close(self) -> None:
        """Commit the remaining work, copy the newest commit into the model, and leave the run.

        In a run that is ``finished``, this waits for the others' last work, so that all end alike.
        """
        self._end(self._setup.options.close_timeout)
        self._setup.raise_what_escaped()

    def hurry(self) -> bool:
        """Close as after a signal, within ``signal_timeout``. A failure is logged, not raised.

        Returns:
            False if the last work could not be committed.
        """
        try:
            self._end(self._setup.options.signal_timeout, hurried=True)
        except GradientMailError as failure:
            _warn_of_lost_work(failure)
            return False
        return True

    def abandon(self) -> None:
        """Leave the run at once. Nothing more is published, and the model stays as it is."""
        self._end(None)

    def __enter__(self) -> Self:
        if not hasattr(self, "_stay"):
            self.start()
        self._joined()
        if self._setup.options.handle_signals:
            self._signals.install()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Close, in haste after Ctrl-C or SIGTERM. After any other error, publish nothing."""
        try:
            if error is None or isinstance(error, FinishedError):
                self.close()
            elif self._signals.caused(error):
                self.hurry()
            else:
                self.abandon()
        except GradientMailError as failure:
            if error is None and not self._signals.terminated:
                raise
            _warn_of_lost_work(failure)
        finally:
            self._signals.uninstall()
        if error is None:
            self._signals.deliver()
            self._signals.exit_if_terminated()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.learner_id!r} of {self._setup.mailbox.url}>"

    def _look(self) -> Outlook:
        return Outlook.of(self._trainer) if self._trainer else self._outlook

    def _joined(self) -> Trainer:
        if self._trainer is None:
            raise ConfigurationError(f"The learner {self.learner_id!r} {self._unavailable}.")
        if self._stay.background.inherited:
            raise ConfigurationError("A session belongs to the process that made it, not a fork.")
        if self._stay.background.calling:
            raise ConfigurationError("on_event must not call the session. Set a flag instead.")
        return self._trainer

    def _evict(self, successor: str, once: bool) -> None:
        """End this session, because ``successor`` is about to overwrite its model."""
        if self._stay.background.inherited or (self._evaluating and once):
            return
        if self._evaluating:
            raise ConfigurationError(
                f"The model is inside a committed() block of {self.learner_id!r}, so {successor}"
                " cannot have it. Leave the block first, or use a copy of the model."
            )
        if (trainer := self._trainer) is None:
            return
        lost = trainer.node.odometer.steps - trainer.settled
        self.abandon()
        self._unavailable = f"was ended when {successor} took its model"
        logging.getLogger("gradientmail").warning(
            "The learner %r %s. It drops up to %d steps. Close a session to keep them.",
            self.learner_id,
            self._unavailable,
            lost,
        )

    def _end(self, timeout: float | None, hurried: bool = False) -> None:
        if self._evaluating:
            raise ConfigurationError("Leave the committed() block before closing.")
        if self._trainer is None or self._stay.background.inherited:
            return
        trainer, self._trainer = self._joined(), None
        tenancy.move_out(self)
        self._unavailable = "is closed. Make a new Session to join again"
        try:
            self._last_commit = self._stay.leave(timeout, hurried)
        finally:
            self._outlook = Outlook.of(trainer)
            self._stay.release()


def _warn_of_lost_work(failure: GradientMailError) -> None:
    logging.getLogger("gradientmail").warning("The last work is not committed: %s", failure)

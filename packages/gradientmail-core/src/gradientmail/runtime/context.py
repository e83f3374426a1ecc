"""What the parts of one node share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from gradientmail.algorithms import DiLoCo
from gradientmail.backends import Backend, NumpyBackend
from gradientmail.clock import Clock, MonotonicClock
from gradientmail.errors import GradientMailError
from gradientmail.events import Event
from gradientmail.mailbox import Mailbox
from gradientmail.preflight import Preflight
from gradientmail.protocol.manifest import PART_SIZE
from gradientmail.protocol.records import Pace
from gradientmail.protocol.run import Run
from gradientmail.rounds import closing
from gradientmail.rounds.roster import Roster
from gradientmail.rounds.timing import Recent, poll_delay
from gradientmail.runtime.corrections import Specs
from gradientmail.runtime.desk import Desk
from gradientmail.runtime.pulse import Pulse
from gradientmail.settings import Options

_logger = logging.getLogger("gradientmail")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a node is given before it joins.

    Attributes:
        algorithm: None takes the run's.
        poll_interval: None polls when something is expected.
        backend: Runs the codecs and merges.
        exact_backend: Runs the outer step, and is known to give NumPy's bytes.
        part_size: For the manifest, should this node found the run.
    """

    mailbox: Mailbox
    learner: str
    algorithm: DiLoCo | None = None
    options: Options = field(default_factory=Options)
    poll_interval: float | None = None
    on_event: Callable[[Event], None] | None = None
    clock: Clock = field(default_factory=MonotonicClock)
    backend: Backend = field(default_factory=NumpyBackend)
    exact_backend: Backend = field(default_factory=NumpyBackend)
    part_size: int = PART_SIZE
    preflight: Preflight | None = None

    def emit(self, event: Event) -> None:
        """Log an event and pass it on. A failing callback is logged, and does not end the run."""
        _logger.log(event.level, "%s", event)
        if self.on_event is not None:
            try:
                self.on_event(event)
            except (Exception, SystemExit):
                _logger.exception("on_event failed on %r.", event)


class Context:
    """One node's identity, tasks and measurements.

    Attributes:
        specs: The model's tensors. None on a node that only closes rounds.
        merging: Held during a merge, which takes a fragment's worth of memory.
        large: Whether a fragment has several parts, so that its copies are worth counting.
        gap: The seconds between rounds.
        latency: The seconds that closers have been needing for a round.
    """

    def __init__(self, setup: Setup, run: Run, incarnation: int, specs: Specs | None) -> None:
        self.setup, self.run, self.incarnation, self.specs = setup, run, incarnation, specs
        self.learner, self.options, self.emit = setup.learner, setup.options, setup.emit
        self.clock, self.now = setup.clock, setup.clock.now
        self.algorithm = run.manifest.algorithm
        self.in_flight = min(self.algorithm.in_flight or run.fragments, run.fragments)
        self.desk = Desk(called=[-1] * run.fragments)
        self.pulse = Pulse()
        self.merging = asyncio.Lock()
        self.roster = Roster()
        self.standings = closing.Standings()
        self.gap, self.latency, self.upload, self.lag = Recent(), Recent(), Recent(), Recent()
        self.large = any(len(layout.parts) > 1 for layout in run.layouts)
        self.leaving = False
        self._tasks: dict[asyncio.Task[None], None] = {}

    @property
    def cramped(self) -> bool:
        """A leaver closes round upon round, so with a large model it does one thing at a time."""
        return self.large and self.leaving

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run ``work`` until it ends or the node stops. Its failure is the node's."""
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._finished)
        if self.desk.error:
            task.cancel()

    def fail(self, error: BaseException) -> None:
        """Stop working. The trainer raises the first such error at its next call."""
        if not isinstance(error, GradientMailError):
            cause, error = error, GradientMailError(f"The background work failed: {error!r}.")
            error.__cause__ = cause
        self.desk.error = self.desk.error or error
        self.cancel()
        self.alert()

    def cancel(self) -> None:
        """Cancel every task."""
        for task in self._tasks:
            task.cancel()

    def alert(self) -> None:
        """Announce a change that concerns the trainer too."""
        self.desk.attention = True
        self.pulse.notify()

    def poll_delay(self, elapsed: float, expected: float) -> float:
        """The seconds until the next look for something that usually takes ``expected``."""
        return self.setup.poll_interval or poll_delay(elapsed, expected)

    def pace(self) -> Pace:
        """This node's measurements of itself."""
        step, upload, lag = self.desk.step_seconds, self.upload.value, self.lag.value
        return Pace(step=round(step, 6), upload=round(upload, 3), lag=round(lag, 3))

    def expected_gap(self) -> float:
        """The seconds between rounds, from this node's own pace until some have been seen."""
        steps = self.algorithm.sync_every / self.run.fragments
        return self.gap.value or self.desk.step_seconds * steps

    def grace(self) -> float:
        """How long a round with its quorum waits for the others."""
        lag = self.standings.typical.lag or self.lag.value
        return closing.grace(self.expected_gap(), self.run.fragments, lag)

    def patience(self) -> float:
        """How long a closer gets before the next one starts."""
        upload = self.standings.typical.upload or self.upload.value
        return closing.patience(self.latency.value, self.grace(), upload, len(self.roster.members))

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

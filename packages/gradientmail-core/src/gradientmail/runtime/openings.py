"""The rounds that are open: finding their markers, and creating them."""

from collections.abc import Callable
from dataclasses import dataclass

from gradientmail.errors import CorruptObjectError, StalledError
from gradientmail.events import Stalled
from gradientmail.protocol import keys
from gradientmail.protocol.records import Marker
from gradientmail.rounds import closing
from gradientmail.runtime.context import Context


@dataclass(frozen=True)
class Opening:
    """An open round's marker, and when this node learned of it.

    If it came in a ``backlog``, it may be much older than that.
    """

    marker: Marker
    at: float
    backlog: bool


class Openings:
    """Keeps the desk's ``opened`` and ``called`` current.

    Attributes:
        open: The rounds whose markers were read, and whose records were not.
        on_open: Called with each round that opens.
    """

    def __init__(self, context: Context) -> None:
        self.open: dict[int, Opening] = {}
        self.on_open: Callable[[int, Opening], None] = lambda round, opening: None
        self._context, self._desk = context, context.desk
        self._requested, self._parting = -1, False
        self._called_at = context.now()

    def start(self) -> None:
        """Follow the markers after the head."""
        self._context.spawn(self._watch_markers())
        self._context.spawn(self._watch_for_stalls())

    def request(self, round: int, parting: bool = False) -> None:
        """Open the rounds up to ``round``, unless another node does so first."""
        self._requested, self._parting = max(self._requested, round), parting
        self._context.pulse.notify()

    def call(self, round: int) -> None:
        """Note that a round asks, or has asked, for deltas."""
        context, called = self._context, self._desk.called
        if round > (newest := max(called)):
            if newest >= 0:
                context.gap.add(context.now() - self._called_at)
            self._called_at = context.now()
        called[round % len(called)] = max(called[round % len(called)], round)

    async def _watch_markers(self) -> None:
        context, desk = self._context, self._desk
        backlog = True
        while True:
            await context.pulse.until(lambda: desk.opened < desk.head + context.in_flight)
            if not backlog:
                elapsed = context.now() - self._called_at
                delay = context.poll_delay(elapsed, context.gap.value)
                await context.pulse.until(lambda: self._requested > desk.opened, delay)
            round = desk.opened + 1
            marker = await self._marker(round, create=self._requested >= round)
            if marker is not None and round > desk.opened:
                self.open[round] = Opening(marker, context.now(), backlog)
                desk.opened = round
                if not marker.parting:
                    self.call(round)
                self.on_open(round, self.open[round])
                context.alert()
            # Look again at once. A node that took one marker a poll would mistake its own
            # polling for the pace of the run, and fall behind for good.
            backlog = marker is not None and marker.opener != context.learner

    async def _marker(self, round: int, create: bool) -> Marker | None:
        context = self._context
        key = keys.marker(round % context.run.fragments, round)
        try:
            if not create:
                return await context.run.note(key, Marker)
            ranking = closing.rank(round, context.roster, context.standings)
            if context.options.closes_rounds and (self._parting or not ranking):
                ranking = [context.learner]
            closer = ranking[0] if ranking else None
            marker = Marker(opener=context.learner, closer=closer, parting=self._parting)
            return await context.run.decide(key, marker)
        except CorruptObjectError:
            # That a marker exists is all that matters. The rest only saves work.
            return Marker()

    async def _watch_for_stalls(self) -> None:
        """Counts its own ticks, so that a laptop waking up does not find the run stalled."""
        context, desk = self._context, self._desk
        tick = min(context.options.stall_timeout / 4, 5.0)
        head, waited, warned = desk.head, 0.0, 0.0
        while True:
            await context.clock.sleep(tick)
            if desk.head > head or desk.opened == desk.head:
                head, waited, warned = desk.head, 0.0, 0.0
            elif (waited := waited + tick) > context.options.stall_timeout:
                raise StalledError(
                    f"Round {head + 1} of {context.run.mailbox.url} has been open for"
                    f" {waited:.0f} s. Check that some node closes rounds, and that the others can"
                    " upload. If rounds do take this long, raise Options.stall_timeout."
                )
            elif waited > max(30.0, 2 * context.patience(), 4 * warned):
                warned = waited
                context.emit(Stalled(head + 1, waited))

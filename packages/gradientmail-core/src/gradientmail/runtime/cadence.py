"""When a learner opens a round, follows one, or has to wait for one."""

import math
from collections.abc import Callable

from gradientmail.rounds.timing import steps_before
from gradientmail.runtime.context import Context


class Cadence:
    """Counts in steps, on the training thread. Entering a round restarts the count.

    Args:
        request: Asks the background to open a round.
        anchored: Gives the version of a fragment that the model has applied.

    Attributes:
        round: The newest round that this learner has entered.
        called: By fragment, the newest such round.
        due: The step count at which something happens next, unless news comes first.
    """

    def __init__(
        self, context: Context, request: Callable[[int], None], anchored: Callable[[int], int]
    ) -> None:
        self.round = context.desk.head
        self.called = [-1] * context.run.fragments
        self.due = 0.0
        self._context, self._desk = context, context.desk
        self._request, self._anchored = request, anchored
        self._entered_at = 0
        # For overlap_steps: by round, the step count at which the learner waits for its commit.
        self._limits: dict[int, int] = {}

    def advance(self) -> None:
        """Enter the rounds that others have opened, and open those that are due.

        In lockstep, every learner takes all of its own steps instead of following.
        """
        context, desk = self._context, self._desk
        if not (lockstep := context.algorithm.overlap_steps == 0):
            self.follow()
        due = math.inf
        while not (lockstep and self.blocked()):
            round = max(self.round, desk.head if lockstep else desk.opened) + 1
            gap = steps_before(round, context.algorithm.sync_every, context.run.fragments)
            if desk.steps < self._entered_at + gap:
                due = self._entered_at + gap
                break
            if round > desk.head + context.in_flight:
                break
            self.open(round)
        self.due = min([due, *self._limits.values()])

    def follow(self) -> None:
        """Enter the rounds that have asked for deltas."""
        for round in sorted(self._desk.called):
            if round > self.called[round % len(self.called)]:
                self._enter(round)

    def open(self, round: int) -> None:
        """Enter a round, and have it opened."""
        self._enter(round)
        self._request(round)

    def blocked(self) -> bool:
        """Whether ``overlap_steps`` forbids another step until a commit has been applied."""
        run = self._context.run
        for round, limit in list(self._limits.items()):
            fragment = round % run.fragments
            applied = self._anchored(fragment) >= run.version_at(fragment, round)
            if applied or fragment in self._desk.stuck:
                del self._limits[round]
            elif self._desk.steps >= limit:
                return True
        return False

    def _enter(self, round: int) -> None:
        self.called[round % len(self.called)] = round
        if round > self.round:
            self.round, self._entered_at = round, self._desk.steps
        if (overlap := self._context.algorithm.overlap_steps) is not None:
            self._limits[round] = self._desk.steps + overlap

"""The half of a learner that runs on the training thread, and alone touches the model."""

import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

from gradientmail.errors import GradientMailError, StalledError
from gradientmail.events import Left
from gradientmail.runtime.account import Account, Mark
from gradientmail.runtime.cadence import Cadence
from gradientmail.runtime.corrections import Correction
from gradientmail.runtime.joining import Host
from gradientmail.runtime.model import Model
from gradientmail.runtime.node import Node
from gradientmail.serialization import Floats

# Drafts that may be on their way at once. More would only cost memory and delay each other.
_UPLOADS = 2

_logger = logging.getLogger("gradientmail")


class Trainer:
    """Counts steps, sends drafts and applies corrections.

    Attributes:
        shield: Entered around each change to the model, which a signal must not cut in two.
        farewells: Run on the loop once the last work is committed, while the lease still stands.
        dropped: The step count when a rejection last threw work away.
    """

    def __init__(self, host: Host, node: Node, model: Model) -> None:
        self.shield: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        self.farewells: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self.dropped = 0
        self.desk, self.host = node.context.desk, host
        self.node, self._model = node, model
        self._context, self._run = node.context, node.context.run
        self._algorithm = node.context.algorithm
        self._samples = 0
        self._loss: Any = None
        self._cadence = Cadence(
            node.context,
            request=lambda round: host.post(functools.partial(node.openings.request, round)),
            anchored=lambda fragment: self.accounts[fragment].anchor.version,
        )
        self._timed: Mark | None = None
        self._leaving = False
        self._check_due = 1
        self.accounts: list[Account] = []

    async def align(self) -> None:
        """Copy the run's weights into the model. This comes before the first step."""
        anchors = await self.host.call(self.node.hand_over())
        self.accounts = [Account(self._model, anchor, self._now()) for anchor in anchors]

    def count(self, samples: int, loss: Any) -> bool:
        """Count one step. True if ``sync`` has something to do."""
        desk = self.desk
        desk.steps += 1
        self._samples += samples
        self._loss = loss
        return desk.attention or desk.steps >= self._cadence.due

    def credit(self, steps: int, samples: int) -> None:
        """Count work at a moment when ``sync`` cannot follow."""
        self.desk.steps += steps
        self._samples += samples

    @property
    def due(self) -> bool:
        """Whether the next ``count`` is already known to return True."""
        return self.desk.attention or self.desk.steps + 1 >= self._cadence.due

    @property
    def settled(self) -> int:
        """The steps that every fragment has committed, unless they were ``dropped``."""
        return min(account.since.steps for account in self.accounts)

    async def rest(self, until: Callable[[], object], flush: bool = False) -> None:
        """Answer rounds without stepping. ``flush`` also opens them, until all work is settled."""
        desk = self.desk
        try:
            while not until():
                desk.waiting = True
                # In lockstep nobody follows a round, but a learner at rest will never be due.
                self._cadence.follow()
                self._exchange()
                if flush and self.settled < desk.steps and self._cadence.round <= desk.head:
                    self._cadence.open(desk.head + 1)
                    self._exchange()
                self.host.post(self._context.pulse.notify)
                await self.host.call(self.node.wait(lambda: desk.attention or until(), None))
        finally:
            if desk.waiting:
                desk.waiting, self._timed = False, self._now()

    async def sync(self) -> None:
        """Do what is due. This waits only for ``overlap_steps``."""
        self._measure_pace()
        self._exchange()
        try:
            while self._cadence.blocked():
                self.desk.waiting = True
                self._exchange()
                if self._cadence.blocked():
                    await self._attend(self._context.options.stall_timeout)
                    self._exchange()
        finally:
            if self.desk.waiting:
                self.desk.waiting, self._timed = False, self._now()

    async def leave(self, timeout: float) -> None:
        """Commit the remaining work, copy the newest commit into the model, and stop the node."""
        context, node, desk = self._context, self.node, self.desk
        self.give_up_after(timeout)
        self._leaving = True
        try:
            self._model.check_unchanged()
            self._exchange()
            await self._attend_during(node.begin_leaving)
            while desk.owed:
                self.host.post(context.pulse.notify)
                await self._attend(None)
                self._exchange()
            await self._attend_during(node.finish_leaving)
            with self.shield():
                await self.align()
            for farewell in self.farewells:
                await self.host.call(node.guarded(farewell()))
        except BaseException:
            await self.abandon()
            raise
        await self.host.call(node.stop(tidy=True))
        if desk.error:
            _logger.warning(
                "The work is committed, but a keyframe or a sweep is not: %s", desk.error
            )
        context.emit(Left(self._run.mailbox.url, context.learner))

    def give_up_after(self, seconds: float) -> None:
        """Set a deadline for leaving, which ends every wait. The earliest one counts."""
        self.host.post(functools.partial(self.node.fail_after, seconds, self._timed_out("leaving")))

    async def wait_for(self, learners: int, timeout: float) -> int:
        """See ``Node.wait_for``. Waiting counts as progress, so the learner stays live."""
        self.desk.waiting = True
        try:
            return await self.host.call(self.node.wait_for(learners, timeout))
        finally:
            self.desk.waiting = False

    async def abandon(self) -> None:
        """Drop the lease and stop the node. Nothing more is published."""
        await self.host.call(self.node.stop())

    @contextlib.contextmanager
    def committed(self) -> Iterator[None]:
        """Put the anchors into the model, and afterwards the very bytes that it held."""
        adapter, specs = self._model.adapter, self._model.specs.values()
        saved = adapter.snapshot([spec.name for spec in specs if spec.role != "frozen"])
        try:
            for account in self.accounts:
                account.copy_anchor()
            yield
        finally:
            with self.shield():
                adapter.apply(saved)

    def _exchange(self) -> None:
        desk = self.desk
        desk.attention = False
        if desk.error:
            desk.attention = True
            raise desk.error
        with self.shield(), self._all_or_nothing():
            if desk.steps >= self._check_due:
                self._model.check_unchanged()
                self._check_due = desk.steps + self._algorithm.sync_every
            for fragment, account in enumerate(self.accounts):
                if correction := desk.corrections.pop(fragment, None):
                    if correction.drops_work:
                        self.dropped = desk.steps
                    account.apply(correction, self._now())
                    # Unmapping its arrays takes time too, which the loop can spare.
                    spent = [correction]
                    del correction
                    self.host.post(functools.partial(self._release, spent))
            if self._leaving:
                self._send_parting()
            else:
                self._cadence.advance()
                self._answer_rounds()

    def _release(self, spent: list[Correction]) -> None:
        spent.clear()
        self.desk.released += 1
        self._context.pulse.notify()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """An exchange that breaks off may leave half a correction, which must not be published."""
        try:
            yield
        except BaseException as error:
            failure = error if isinstance(error, GradientMailError) else None
            self.desk.error = failure or GradientMailError(
                f"A step() broke off with {error!r}. Join again to go on from the last commit."
            )
            self.host.post(functools.partial(self._context.fail, self.desk.error))
            if failure is None:
                self._model.check_unchanged()
            raise

    def _answer_rounds(self) -> None:
        """Send the fragments that were called for, the longest unanswered first.

        A round that this learner could not answer in time is answered late, not skipped.
        """
        desk, algorithm = self.desk, self._algorithm
        enough = algorithm.sync_every // max(16, 2 * len(self.accounts))
        enough = 0 if desk.waiting else max(enough, 1) if algorithm.quorum == 1 else 1
        for account in sorted(self.accounts, key=lambda account: account.answered):
            if (
                account.sent
                or self._cadence.called[account.anchor.layout.index] <= account.answered
            ):
                continue
            if desk.steps - account.since.steps < enough:
                self._cadence.due = min(self._cadence.due, account.since.steps + enough)
                continue
            account.wanted_at = account.wanted_at or self._context.now()
            if self._has_room():
                self._send(account)

    def _send_parting(self) -> None:
        desk, head = self.desk, self.desk.head
        for round in range(head + 1, head + 1 + len(self.accounts)):
            account = self.accounts[fragment := round % len(self.accounts)]
            if account.sent is None and account.since.steps == desk.steps:
                desk.owed.discard(fragment)
                continue
            desk.owed.add(fragment)
            # The others wait behind the next round's delta, so it goes unless room is on its way.
            crowded = sum(bool(each.sent) for each in self.accounts) > _UPLOADS
            crowded &= round > head + 1 or any(map(self._being_settled, self.accounts))
            if account.sent is None and self._context.leaving and self._has_room() and not crowded:
                self._send(account)

    def _being_settled(self, account: Account) -> bool:
        """Whether it has a delta outstanding, and a round that only remains to be replayed."""
        fragment = account.anchor.layout.index
        behind = account.anchor.version < self._run.version_at(fragment, self.desk.head)
        return account.sent is not None and behind and fragment not in self.desk.stuck

    def _has_room(self) -> bool:
        return self.desk.blank is not None and len(self.desk.uploading) < _UPLOADS

    def _send(self, account: Account) -> None:
        loss = None if self._loss is None else self._model.adapter.defer(self._loss)
        blank, self.desk.blank = cast(Floats, self.desk.blank), None
        draft = account.draft(blank, self._now(), loss, self._leaving)
        self.desk.uploading.add(account.anchor.layout.index)
        self.host.post(functools.partial(self.node.outbox.send, draft))

    async def _attend(self, timeout: float | None) -> None:
        if not await self.host.call(self.node.wait(lambda: self.desk.attention, timeout)):
            raise self._timed_out("waiting for a round of")

    async def _attend_during(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Go on taking corrections while the node does ``work``, as its replays wait for that."""
        context, done = self._context, False

        async def run() -> None:
            nonlocal done
            await work()
            done = True
            context.alert()

        self.host.post(lambda: context.spawn(run()))
        while not done:
            await self._attend(None)
            self._exchange()
        self._exchange()

    def _timed_out(self, what: str) -> StalledError:
        return StalledError(
            f"{self._context.learner!r} ran out of time {what}"
            f" {self._run.mailbox.url}. The model keeps its weights. Check the store and the other"
            " nodes, or allow more time in Options."
        )

    def _measure_pace(self) -> None:
        now, desk = self._now(), self.desk
        if self._timed is not None and (steps := now.steps - self._timed.steps):
            seconds = (now.time - self._timed.time) / steps
            desk.step_seconds = (desk.step_seconds + seconds) / 2 if desk.step_seconds else seconds
        self._timed = now

    def _now(self) -> Mark:
        return Mark(self.desk.steps, self._samples, self._context.now())

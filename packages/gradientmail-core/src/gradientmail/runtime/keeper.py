"""Work off the commit path: keyframes, sweeps and repairs."""

import contextlib
from collections.abc import Mapping

from gradientmail.codecs import codec_named
from gradientmail.errors import CorruptObjectError
from gradientmail.protocol import keys
from gradientmail.protocol.replica import Replica
from gradientmail.protocol.sealing import seal
from gradientmail.rounds import keeping
from gradientmail.runtime.context import Context
from gradientmail.runtime.log import Log
from gradientmail.runtime.presence import Presence
from gradientmail.runtime.sweeping import sweepable


def keyframe_period(context: Context, fragment: int) -> int:
    """The versions between a fragment's keyframes. Every node arrives at the same number."""
    if period := context.run.manifest.retention.keyframe_every:
        return period
    layout, codec = context.run.layouts[fragment], codec_named(context.algorithm.codec)
    keyframe = 4 * layout.size * (1 + context.algorithm.optimizer().slots) + layout.buffer_bytes
    update = layout.size * codec_named(codec.update_codec or codec.name).bits / 8
    return keeping.keyframe_period(keyframe, update)


class Keeper:
    """Uploads the keyframes of the rounds that this node closed, and answers calls for help."""

    def __init__(
        self, context: Context, log: Log, presence: Presence, held: Mapping[int, Replica]
    ) -> None:
        self._context, self._log, self._presence, self._held = context, log, presence, held
        self._queue: dict[int, int] = {}
        self._busy = False

    @property
    def idle(self) -> bool:
        """Whether no keyframe is waiting or on its way."""
        return not self._queue and not self._busy

    def start(self) -> None:
        """Begin both duties."""
        self._context.spawn(self._write_keyframes())
        self._context.spawn(self._repair())

    def consider(self, fragment: int, version: int) -> None:
        """Write a keyframe of a version that this node committed, if one is due."""
        context = self._context
        every = context.run.manifest.retention.checkpoint_every
        period = keyframe_period(context, fragment)
        due = keeping.keyframe_due(fragment, context.run.fragments, version, period)
        if due or (every and version % every == 0):
            self._queue[fragment] = version
            context.pulse.notify()

    async def _write_keyframes(self) -> None:
        context, run = self._context, self._context.run
        while await context.pulse.until(self._ripe):
            self._busy, fragment = True, self._ripe()[0]
            del self._queue[fragment]
            # If the upload had to wait and the fragment has moved on, the newer version serves.
            await self._upload(self._held[fragment])
            # If the head's record is unreadable, nothing's age is known.
            with contextlib.suppress(CorruptObjectError):
                seconds = run.manifest.retention.seconds
                doomed = await sweepable(run, self._log, fragment, context.desk.head, seconds)
                await run.mailbox.delete([entry.key for entry in doomed])
            self._busy = False
            context.pulse.notify()

    def _ripe(self) -> list[int]:
        return [index for index, due in self._queue.items() if self._held[index].version >= due]

    async def _upload(self, replica: Replica) -> None:
        await self._context.run.upload(replica.theta.key, replica.keyframe())

    async def _repair(self) -> None:
        context, presence = self._context, self._presence
        while await context.pulse.until(lambda: presence.requests):
            requests, presence.requests = presence.requests, []
            for request in requests:
                if await self._supply(request):
                    await context.run.mailbox.delete([str(request)])
                    presence.requests = []

    async def _supply(self, request: keys.RequestKey) -> bool:
        run = self._context.run
        if request.kind == "keyframe":
            replica = self._held.get(fragment := request.round % run.fragments)
            if replica is None or run.round_of(fragment, replica.version) < request.round:
                return False
            await self._upload(replica)
            return True
        if (record := self._log.recent.get(request.round)) is None:
            return False
        resealed, data = seal(keys.record(request.round), record)
        # A record from a later release may have had fields that this one dropped.
        if resealed.checksum != record.checksum:
            return False
        await run.mailbox.put(keys.record(request.round), data)
        return True

"""A fragment's floor: the keyframe below which a sweep deletes all but the checkpoints.

A sweep and a reader apply one rule. Where a record is unreadable, the sweep errs towards keeping
and the reader towards "swept", so a reader never takes a sweep for damage.
"""

import contextlib
from collections.abc import Awaitable, Callable, Sequence

from gradientmail.errors import CorruptObjectError
from gradientmail.protocol import keys
from gradientmail.protocol.history import History
from gradientmail.protocol.records import Version
from gradientmail.protocol.run import Run

GENERATIONS = 2

_Test = Callable[[Version], Awaitable[bool]]


async def sweep_floor(
    run: Run,
    history: History,
    listed: Sequence[Version],
    head: int,
    seconds: float,
    generations: int,
) -> int | None:
    """The version that a sweep may go up to, given a fragment's keyframes, newest first."""
    now = (await history.record(head)).elapsed

    async def born(theta: Version) -> float:
        if not theta.version:
            return 0.0
        # Where a record is unreadable, a later one's time errs on the side of keeping.
        for round in range(run.round_of(theta.fragment, theta.version), head):
            with contextlib.suppress(CorruptObjectError):
                return (await history.record(round)).elapsed
        return now

    async def old_enough(theta: Version) -> bool:
        return await born(theta) <= now - seconds

    return await _floor(listed, generations, old_enough, lambda theta: proven(history, theta))


async def furthest_floor(run: Run, history: History, fragment: int, head: int) -> int | None:
    """The version past which no sweep can have gone, or None if its keyframe is lost."""

    async def old_enough(theta: Version) -> bool:
        with contextlib.suppress(CorruptObjectError):
            then = await history.record(run.round_of(fragment, theta.version))
            horizon = (await history.record(head)).elapsed - run.manifest.retention.seconds
            return then.elapsed <= horizon
        return True

    async def usable(theta: Version) -> bool:
        return True

    newest = run.version_at(fragment, head)
    listed = {t.version: t for t in await run.keyframes(fragment) if t.version <= newest}
    floor = await _floor(list(listed.values()), GENERATIONS, old_enough, usable)
    # ``gc`` keeps one generation, and leaves a sign of how far it went.
    trims = [keys.ordinal(entry.key) for entry in await run.mailbox.list(keys.TRIMS)]
    trimmed = run.version_at(fragment, max((at for at in trims if at is not None), default=-1))
    candidates = [version for version in listed if version <= trimmed or version == floor]
    return max(candidates, default=None)


async def proven(history: History, theta: Version) -> bool:
    """Whether a keyframe is known to be the log's, so that a sweep may rely on it."""
    with contextlib.suppress(CorruptObjectError):
        return await history.committed(theta)
    return False


async def _floor(
    listed: Sequence[Version], generations: int, old_enough: _Test, usable: _Test
) -> int | None:
    """The newest usable keyframe that is old enough, and has enough generations above it."""
    first_old = 0
    end = len(listed)
    while first_old < end:
        middle = (first_old + end) // 2
        if await old_enough(listed[middle]):
            end = middle
        else:
            first_old = middle + 1
    found = 0
    for position, theta in enumerate(listed):
        if (found < generations - 1 or position >= first_old) and await usable(theta):
            found += 1
            if found >= generations:
                return theta.version
    return None

"""Deleting what no reader needs any more."""

import contextlib
from collections.abc import Sequence
from typing import Final

from gradientmail.errors import CorruptObjectError
from gradientmail.mailbox import Entry
from gradientmail.protocol import keys
from gradientmail.protocol.checkpoints import checkpoints
from gradientmail.protocol.history import History
from gradientmail.protocol.records import Version
from gradientmail.protocol.run import Run
from gradientmail.rounds.keeping import Kept

_KINDS: Final = ("keyframes", "updates", "open")


async def sweepable(
    run: Run, history: History, fragment: int, head: int, seconds: float, generations: int = 2
) -> list[Entry]:
    """A fragment's keyframes, updates and markers that may go, oldest first.

    What stays: the checkpoints, the newest ``generations`` of keyframes, whatever is younger than
    ``seconds`` on the run's clock, and everything about rounds after ``head``.
    """
    newest = run.version_at(fragment, head)
    listed = [theta for theta in await run.keyframes(fragment) if theta.version <= newest]
    floor = await _floor(run, history, listed, head, seconds, generations)
    if floor is None:
        return []
    pinned = [run.version_at(fragment, kept.round) for kept in await checkpoints(run, head)]
    stored = [
        (number if kind == "keyframes" else run.version_at(fragment, number), kind, entry)
        for kind in _KINDS
        for entry in await run.mailbox.list(keys.folder(kind, fragment))
        if (number := keys.ordinal(entry.key)) is not None
    ]
    stored.sort(key=lambda found: (found[0], found[2].key))
    # A reset that lost its round leaves a keyframe that the log does not know. Only those that
    # something would be deleted for are checked, so a sweep's cost does not grow with the pins.
    doubted: set[int] = set()
    while True:
        kept = Kept(sorted({theta.version for theta in listed} - doubted), floor, pinned)
        needed = {"keyframes": kept.keyframe, "updates": kept.update, "open": floor.__lt__}
        doomed = [
            (version, entry)
            for version, kind, entry in stored
            if not needed[kind](version) and not (kind == "keyframes" and version in doubted)
        ]
        bases = {kept.base_above(version) for version, _ in doomed}
        relied_on = [theta for theta in listed if theta.version in bases]
        proven = {theta.version for theta in relied_on if await _sound(history, theta)}
        if not (unproven := {theta.version for theta in relied_on} - proven):
            return [entry for _, entry in doomed]
        doubted |= unproven


async def _sound(history: History, theta: Version) -> bool:
    with contextlib.suppress(CorruptObjectError):
        return theta == await history.theta(theta.fragment, theta.version)
    return False


async def _floor(
    run: Run,
    history: History,
    listed: Sequence[Version],
    head: int,
    seconds: float,
    generations: int,
) -> int | None:
    """The newest keyframe that is old enough, and has enough generations above it.

    Readers reckon with this in ``checkpoints.sweep_floor``, which must never come out lower.
    """
    now = (await history.record(head)).elapsed

    async def born(theta: Version) -> float:
        if not theta.version:
            return 0.0
        # Where a record is unreadable, a later one's time errs on the side of keeping.
        for round in range(run.round_of(theta.fragment, theta.version), head):
            with contextlib.suppress(CorruptObjectError):
                return (await history.record(round)).elapsed
        return now

    low, high = 0, len(listed)
    while low < high:
        middle = (low + high) // 2
        old = await born(listed[middle]) <= now - seconds
        low, high = (low, middle) if old else (middle + 1, high)
    found = 0
    for position, theta in enumerate(listed):
        if (found < generations - 1 or position >= low) and await _sound(history, theta):
            found += 1
            if found >= generations:
                return theta.version
    return None

"""Deleting what no reader needs any more."""

import contextlib
from collections.abc import Sequence

from gradientmail.errors import CorruptObjectError
from gradientmail.mailbox import Entry
from gradientmail.protocol import keys
from gradientmail.protocol.checkpoints import checkpoints
from gradientmail.protocol.history import History
from gradientmail.protocol.records import Version
from gradientmail.protocol.run import Run
from gradientmail.rounds.keeping import Kept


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
    kept = Kept(sorted({theta.version for theta in listed}), floor, pinned)
    doomed = []
    for kind in ("keyframes", "updates", "open"):
        for entry in await run.mailbox.list(keys.folder(kind, fragment)):
            if (number := keys.ordinal(entry.key)) is None:
                continue
            version = number if kind == "keyframes" else run.version_at(fragment, number)
            needed = {"keyframes": kept.keyframe, "updates": kept.update, "open": floor.__lt__}
            if not needed[kind](version):
                doomed.append((version, entry.key, entry))
    return [entry for _, _, entry in sorted(doomed)]


async def _floor(
    run: Run,
    history: History,
    listed: Sequence[Version],
    head: int,
    seconds: float,
    generations: int,
) -> int | None:
    """The newest keyframe that is old enough, and has enough generations above it."""
    now = (await history.record(head)).elapsed

    async def born(theta: Version) -> float:
        if not theta.version:
            return 0.0
        # Where a record is unreadable, a later one's time errs on the side of keeping.
        for round in range(run.round_of(theta.fragment, theta.version), head):
            with contextlib.suppress(CorruptObjectError):
                return (await history.record(round)).elapsed
        return now

    async def sound(theta: Version) -> bool:
        with contextlib.suppress(CorruptObjectError):
            return theta == await history.theta(theta.fragment, theta.version)
        return False

    low, high = 0, len(listed)
    while low < high:
        middle = (low + high) // 2
        old = await born(listed[middle]) <= now - seconds
        low, high = (low, middle) if old else (middle + 1, high)
    found = 0
    for position, theta in enumerate(listed):
        if (found < generations - 1 or position >= low) and await sound(theta):
            found += 1
            if found >= generations:
                return theta.version
    return None

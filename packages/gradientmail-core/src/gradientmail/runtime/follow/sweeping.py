"""Deleting what no reader needs any more."""

from typing import Final

from gradientmail.mailbox import Entry
from gradientmail.protocol import floors, keys
from gradientmail.protocol.checkpoints import checkpoints
from gradientmail.protocol.history import History
from gradientmail.protocol.run import Run
from gradientmail.rounds.keeping import Kept

_KINDS: Final = ("keyframes", "updates", "open")


async def sweepable(
    run: Run,
    history: History,
    fragment: int,
    head: int,
    seconds: float,
    generations: int = floors.GENERATIONS,
) -> list[Entry]:
    """A fragment's keyframes, updates and markers that may go, oldest first.

    What stays: the checkpoints, the newest ``generations`` of keyframes, whatever is younger than
    ``seconds`` on the run's clock, and everything about rounds after ``head``.
    """
    newest = run.version_at(fragment, head)
    listed = [theta for theta in await run.keyframes(fragment) if theta.version <= newest]
    floor = await floors.sweep_floor(run, history, listed, head, seconds, generations)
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
        proven = {theta.version for theta in relied_on if await floors.proven(history, theta)}
        if not (unproven := {theta.version for theta in relied_on} - proven):
            return [entry for _, entry in doomed]
        doubted |= unproven

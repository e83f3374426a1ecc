"""Who is in the run, from successive listings of the leases."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gradientmail.protocol.keys import LeaseKey

# Of a lease's length: how often it is renewed, and the most silence one listing can witness.
RENEWAL = 0.4
_WITNESSED = 0.6
# For how many lease lengths a node waits to have a damaged object restored.
REPAIR_LEASES = 3
_REMEMBERED = 4096


@dataclass
class _Watch:
    tag: str
    silence: float = 0.0
    renewed: bool = False


class Roster:
    """Judges leases by the observer's clock alone: one runs out if it stays unchanged for long.

    A gap between listings counts for little, since the store or the observer may have been away.
    """

    def __init__(self) -> None:
        self.members: dict[str, LeaseKey] = {}
        self.listed_at = -math.inf
        self._watches: dict[LeaseKey, _Watch] = {}
        self._departures: dict[str, float] = {}

    def observe(self, leases: Mapping[LeaseKey, str], at: float) -> None:
        """Take in each lease's tag, from a listing that began at ``at``."""
        before, self._watches = self._watches, {}
        for key, tag in sorted(leases.items()):
            watch = self._watches[key] = before.get(key) or _Watch(tag)
            if watch.tag != tag:
                self._watches[key] = _Watch(tag, renewed=True)
            elif key in before:
                watch.silence += min(at - self.listed_at, _WITNESSED * key.milliseconds / 1000)
        newest = {key.learner: key for key in self._watches}
        members = {learner: key for learner, key in newest.items() if self._overdue(key) < 1}
        for learner, key in self.members.items():
            # A lease that ran out without one renewal was left over from before our time.
            leftover = key in self._watches and not self._watches[key].renewed
            if learner not in members and key.state in ("training", "leaving") and not leftover:
                self.saw_work(learner, at)
        self.members, self.listed_at = members, at

    def saw_work(self, learner: str, at: float) -> None:
        """Note that a learner was training until ``at``, whether or not its lease was seen."""
        self._departures.pop(learner, None)
        self._departures[learner] = at
        if len(self._departures) > _REMEMBERED:
            del self._departures[next(iter(self._departures))]

    def training(self) -> set[str]:
        """The live learners: their leases are fresh, and they make progress."""
        return {learner for learner, key in self.members.items() if key.state == "training"}

    def cohort(self, since: float) -> set[str]:
        """The learners that have been training at some time after ``since``."""
        present = {
            name for name, key in self.members.items() if key.state in ("training", "leaving")
        }
        return present | {learner for learner, at in self._departures.items() if at >= since}

    def quiet(self, learner: str) -> bool:
        """Whether a member has missed a renewal."""
        return self._overdue(self.members[learner]) > _WITNESSED

    def superseded(self, learner: str, incarnation: int) -> bool:
        """Whether a later process holds a lease under this id."""
        return any(k.learner == learner and k.incarnation > incarnation for k in self._watches)

    def abandoned(self) -> list[LeaseKey]:
        """Leases that ran out long ago, and may be deleted."""
        return [key for key in self._watches if self._overdue(key) >= 3]

    def _overdue(self, key: LeaseKey) -> float:
        return self._watches[key].silence * 1000 / max(key.milliseconds, 1)

"""Who is in the run, from successive listings of the leases."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gradientmail.protocol.keys import LeaseKey

# Of a lease's length: how often it is renewed, and the most silence one listing can witness.
RENEWAL = 0.4
_WITNESSED = 0.6
# After so many lease lengths of silence, a lease is deleted.
ABANDONED = 3
# For how many lease lengths a node waits to have a damaged object restored.
REPAIR_LEASES = 3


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

    def observe(self, leases: Mapping[LeaseKey, str], at: float) -> None:
        """Take in each lease's tag, from a listing that began at ``at``."""
        before = self._watches
        self._watches = {}
        for key, tag in sorted(leases.items()):
            if key not in before:
                # In the first listing, a lease may be left over from a node that crashed long ago.
                self._watches[key] = _Watch(tag, renewed=self.listed_at > -math.inf)
            elif before[key].tag != tag:
                self._watches[key] = _Watch(tag, renewed=True)
            else:
                watch = self._watches[key] = before[key]
                watch.silence += min(at - self.listed_at, _WITNESSED * key.milliseconds / 1000)
        newest = {key.learner: key for key in self._watches}
        self.members = {name: key for name, key in newest.items() if self._overdue(key) < 1}
        self.listed_at = at

    def training(self) -> set[str]:
        """The live learners: their leases are fresh, and they make progress."""
        return {learner for learner, key in self.members.items() if key.state == "training"}

    def working(self) -> set[str]:
        """The learners that have taken steps, and have been seen alive since their last silence."""
        return {
            name
            for name, key in self.members.items()
            if key.has_stepped and self._watches[key].renewed and not self.quiet(name)
        }

    def unfinished(self) -> set[str]:
        """The learners that may have work to come.

        One that idles counts if it ever stepped. So does one whose lease has only just run out,
        as it does on a link that is busy with the last deltas.
        """
        newest = {key.learner: key for key in self._watches}
        return {
            name
            for name, key in newest.items()
            if key.state != "serving"
            and (key.state != "idle" or key.revision % 2 == 0)
            and self._overdue(key) < ABANDONED
        }

    def doubtful(self) -> set[str]:
        """The learners that have taken steps, and of which a renewal will tell if they live."""
        return {
            name
            for name, key in self.members.items()
            if key.has_stepped
            and not self.quiet(name)
            and (not self._watches[key].renewed or self._overdue(key) > RENEWAL)
        }

    def quiet(self, learner: str) -> bool:
        """Whether a member has missed a renewal."""
        return self._overdue(self.members[learner]) > _WITNESSED

    def superseded(self, learner: str, incarnation: int) -> bool:
        """Whether a later process holds a lease under this id."""
        return any(k.learner == learner and k.incarnation > incarnation for k in self._watches)

    def abandoned(self) -> list[LeaseKey]:
        """Leases that ran out long ago, and may be deleted."""
        return [key for key in self._watches if self._overdue(key) >= ABANDONED]

    def _overdue(self, key: LeaseKey) -> float:
        return self._watches[key].silence * 1000 / max(key.milliseconds, 1)

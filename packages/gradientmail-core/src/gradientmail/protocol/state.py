"""What the log says of a run, as one value."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from gradientmail.algorithms import DiLoCo
from gradientmail.protocol.manifest import Manifest
from gradientmail.protocol.records import RoundRecord


@dataclass(frozen=True)
class Progress:
    """What the run has committed, over all of its learners, past and present."""

    rounds: int = 0
    steps: int = 0
    samples: int = 0


@dataclass(frozen=True)
class RunState:
    """A run after some of its records.

    A reader that is far behind applies only the last cycle of records, so whatever is kept here
    must follow from those alone.

    Attributes:
        algorithm: The settings in force.
        in_flight: How many rounds may be open at once.
        head: The newest round that is decided, or -1.
    """

    algorithm: DiLoCo
    in_flight: int
    head: int = -1
    progress: Progress = Progress()

    @classmethod
    def founded(cls, manifest: Manifest) -> Self:
        """A run before its first record."""
        algorithm = manifest.algorithm
        # A model with few tensors has fewer fragments than the settings ask for.
        fragments = len(manifest.regions)
        return cls(algorithm, min(algorithm.in_flight or fragments, fragments))

    def apply(self, record: RoundRecord) -> Self:
        """The state after one more record."""
        head = max(self.head, record.round)
        # Every step reaches every fragment in the end, so the fragment that is furthest counts.
        steps = max(self.progress.steps, record.steps)
        samples = max(self.progress.samples, record.samples)
        return dataclasses.replace(self, head=head, progress=Progress(head + 1, steps, samples))

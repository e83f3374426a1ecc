"""The result of verifying a run or an exported file."""

from dataclasses import dataclass

from gradientmail.inspection._auditing.receipt import Receipt


@dataclass(frozen=True, order=True)
class Problem:
    """An object, a tensor or a file, and the rest of a sentence about what is wrong with it."""

    name: str
    problem: str

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


@dataclass(frozen=True, kw_only=True)
class Audit:
    """What was checked, and what was found.

    Attributes:
        receipt: None if there are problems.
        notes: What is no fault, but limits what the audit shows.
        objects: The stored objects, or a file's tensors, that were read and checked.
        size: Their bytes.
        records: The records in the chain.
        updates: The updates that those records name.
        replayed: Those that were still stored, and replayed to their records' digests.
    """

    problems: tuple[Problem, ...]
    receipt: Receipt | None = None
    notes: tuple[str, ...] = ()
    objects: int = 0
    size: int = 0
    records: int = 0
    updates: int = 0
    replayed: int = 0

    @property
    def ok(self) -> bool:
        """Whether nothing is wrong."""
        return not self.problems

"""What the training thread and the background hand each other."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gradientmail.errors import GradientMailError
from gradientmail.protocol.payload import Buffers
from gradientmail.protocol.replica import Replica
from gradientmail.runtime.corrections import Correction
from gradientmail.serialization import Floats


@dataclass(frozen=True)
class Progress:
    """What the run has committed, over all of its learners, past and present."""

    rounds: int = 0
    steps: int = 0
    samples: int = 0


@dataclass(frozen=True)
class Draft:
    """A copy of a fragment of the model, on its way to becoming a delta.

    Attributes:
        anchor: The committed version that the model last applied.
        complete: Finishes the copy into ``weights``, if the device makes it asynchronously.
        buffers: Those that differ from the anchor's.
        loss: Gives the latest loss, which may mean waiting for the device.
        begun: When the work in it began.
        wanted_at: Since when a round has been waiting for it, with no earlier delta in the way.
    """

    anchor: Replica
    weights: Floats
    complete: Callable[[], None] | None
    buffers: Buffers
    steps: int
    samples: int
    loss: Callable[[], float] | None
    begun: float
    wanted_at: float
    parting: bool


@dataclass(slots=True)
class Desk:
    """State that both sides read. Each change is one atomic operation, so it needs no lock.

    Attributes:
        attention: Set by the background after a change that concerns the trainer.
        steps: The steps taken since joining.
        step_seconds: How long one takes.
        waiting: Whether the trainer is blocked on the run, which counts as progress.
        owed: While leaving, the fragments whose work is not all committed yet.
        blank: The array for the next draft. None until the last draft has been encoded.
        uploading: The fragments with a draft that is not stored yet.
        corrections: By fragment, what the model has yet to apply. Whoever pops one owns it.
        released: How many have been applied, and have given their memory back.
        head: The newest round that is decided.
        opened: The newest round that is decided or open.
        called: By fragment, the newest round that asked for deltas.
        stuck: The fragments whose next version is out of reach.
    """

    attention: bool = False
    error: GradientMailError | None = None
    steps: int = 0
    step_seconds: float = 0.0
    waiting: bool = False
    owed: set[int] = field(default_factory=set)
    blank: Floats | None = None
    uploading: set[int] = field(default_factory=set)
    corrections: dict[int, Correction] = field(default_factory=dict)
    released: int = 0
    head: int = -1
    opened: int = -1
    called: list[int] = field(default_factory=list)
    stuck: set[int] = field(default_factory=set)
    progress: Progress = Progress()

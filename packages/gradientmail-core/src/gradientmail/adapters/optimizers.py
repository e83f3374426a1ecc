"""The interface between gradientmail and a framework's optimizers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

__all__ = ["OptimizerAdapter", "TensorState"]

Scalar: TypeAlias = bool | int | float | str | None


@dataclass(frozen=True)
class TensorState:
    """What an optimizer remembers of one tensor, such as Adam's two moments and its step count."""

    arrays: Mapping[str, NDArray[Any]]
    scalars: Mapping[str, Scalar]


class OptimizerAdapter(ABC):
    """Reads and writes the state of a learner's optimizers, by the names of their tensors.

    Every method is called on the training thread.

    Attributes:
        optimizers: The objects whose methods change the state. A signal waits until they return.
    """

    optimizers: Sequence[object] = ()

    @abstractmethod
    def kind(self, name: str) -> str | None:
        """How a tensor is optimized, in words, or None if it is not.

        A stored state is restored only if these words are the same for each of its tensors.
        """

    @abstractmethod
    def snapshot(self) -> Mapping[str, TensorState]:
        """A copy of the state, without hyperparameters.

        Raises:
            ConfigurationError: It holds something that is neither an array nor a scalar.
        """

    @abstractmethod
    def restore(self, states: Mapping[str, TensorState]) -> None:
        """Overwrite the state of these tensors."""

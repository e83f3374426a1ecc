"""How a library expects to find a model on disk, so that an export can write it without one."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from gradientmail.adapters.mapping import Axes

WEIGHTS = "model.safetensors"


class Source(msgspec.Struct, frozen=True, array_like=True):
    """Where a saved tensor comes from.

    Attributes:
        stored: Its name in the run.
        axes: The order of the stored axes that gives the saved layout. Empty if they agree.
    """

    stored: str
    axes: Axes = ()

    @classmethod
    def undoing(cls, stored: str, axes: Axes) -> Self:
        """The source of a tensor that is stored with its axes in this order."""
        if list(axes) == sorted(axes):
            return cls(stored)
        return cls(stored, tuple(np.argsort(axes).tolist()))

    def saved_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The saved shape, given the stored one."""
        return tuple(shape[axis] for axis in self.axes) or shape

    def as_saved(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of the stored tensor in the saved layout."""
        return array.transpose(self.axes) if self.axes else array

    def as_stored(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of the saved tensor in the stored layout."""
        return array.transpose(np.argsort(self.axes).tolist()) if self.axes else array


class Form(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model as one library saves it.

    Attributes:
        tensors: By saved name. None stands for a tensor that the learner keeps out of the run.
        weights: The file that holds them. Libraries read only ``WEIGHTS`` in shards.
        files: The text of the files that lie beside it, such as a config.
        obstacle: Why the model cannot be saved in this form, if it cannot.
    """

    tensors: Mapping[str, Source | None] = {}
    weights: Annotated[str, msgspec.Meta(pattern=r"\A\w+\.safetensors\Z")] = WEIGHTS
    files: Mapping[str, str] = {}
    obstacle: str = ""

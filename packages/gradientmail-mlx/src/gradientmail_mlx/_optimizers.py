"""The state of MLX optimizers, under the paths by which they know the tensors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.optimizers.optimizers import MultiOptimizer, Optimizer
from mlx.utils import tree_flatten, tree_unflatten

from gradientmail.adapters.arrays import with_complex, without_complex
from gradientmail.adapters.optimizers import OptimizerAdapter, Scalar, TensorState
from gradientmail.errors import ConfigurationError
from gradientmail_mlx._transfer import as_array, as_numpy, evaluate

# An optimizer has one step count, on which its moments depend. It is stored beside each tensor's.
_STEP = "optimizer.step"


class MlxOptimizers(OptimizerAdapter):
    """A name is the optimizer's number and a path, as each may update another submodule."""

    def __init__(self, optimizers: Sequence[object], model: Module) -> None:
        self._numbered = {str(number): one for number, one in enumerate(_singles(optimizers))}
        self.optimizers = [*optimizers, *self._numbered.values()]
        self._tensors = {
            path: f" on {array.dtype} {array.shape}"
            for path, array in _flat(model.parameters()).items()  # type: ignore[no-untyped-call]
        }

    def kind(self, name: str) -> str | None:
        number, _, path = name.partition(":")
        if (optimizer := self._numbered.get(number)) is None:
            return None
        # Adafactor has a first moment only with this.
        switch = "" if getattr(optimizer, "beta_1", None) is None else " with beta_1"
        return f"MLX's {type(optimizer).__name__}{switch}{self._tensors.get(path, '')}"

    def snapshot(self) -> Mapping[str, TensorState]:
        states = {}
        for number, optimizer in self._numbered.items():
            values = _flat(optimizer.state)
            evaluate({key: one for key, one in values.items() if isinstance(one, mx.array)})
            by_path: dict[str, dict[str, Any]] = defaultdict(dict)
            for key, value in values.items():
                path, _, field = key.rpartition(".")
                # What has no path is a hyperparameter, or the step count.
                if path:
                    by_path[path] |= {field: value, _STEP: optimizer.step.item()}
            for path, fields in by_path.items():
                states[f"{number}:{path}"] = _copied(path, fields)
        return states

    def restore(self, states: Mapping[str, TensorState]) -> None:
        by_number: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, state in states.items():
            number, _, path = name.partition(":")
            saved = with_complex(state.arrays)
            arrays = {field: as_array(array) for field, array in saved.items()}
            fields: dict[str, Any] = {**state.scalars, **arrays}
            by_number[number]["step"] = mx.array(fields.pop(_STEP), mx.uint64)
            by_number[number] |= {f"{path}.{field}": value for field, value in fields.items()}
        for number, values in by_number.items():
            optimizer = self._numbered[number]
            # In place, as a compiled step has captured this very dict.
            optimizer.state.update(tree_unflatten(list(values.items())))
            # The assignment has the next update fill in the tensors that the save lacks.
            optimizer.state = optimizer.state
            mx.eval(optimizer.state)


def _singles(optimizers: Sequence[object]) -> Iterator[Optimizer]:
    for optimizer in optimizers:
        if isinstance(optimizer, MultiOptimizer):
            yield from _singles(optimizer.optimizers)
        elif isinstance(optimizer, Optimizer):
            yield optimizer
        else:
            raise ConfigurationError(
                "optimizer must be an mlx.optimizers.Optimizer or a list of them, not a"
                f" {type(optimizer).__name__}."
            )


def _flat(tree: Any) -> dict[str, Any]:
    return dict(tree_flatten(tree))


def _copied(path: str, fields: Mapping[str, Any]) -> TensorState:
    arrays, scalars = {}, {}
    for field, value in fields.items():
        if isinstance(value, mx.array):
            arrays[field] = as_numpy(value).copy()
        elif isinstance(value, Scalar):
            scalars[field] = value
        else:
            raise ConfigurationError(
                f"The optimizer's {field!r} of {path!r} is a {type(value).__name__}, not an array"
                " or a number."
            )
    return TensorState(without_complex(arrays), scalars)

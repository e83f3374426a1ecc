"""The adapter for ``torch.nn.Module``."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import ClassVar

import torch

from gradientmail.adapters import Adapter
from gradientmail.adapters.forms import Form, Source
from gradientmail.adapters.mapping import Axes, Patterns, TensorMap
from gradientmail.adapters.optimizers import OptimizerAdapter
from gradientmail.errors import ConfigurationError
from gradientmail.serialization import Floats, Region, Schema, TensorBytes
from gradientmail_torch import _forms, _inventory, _peft, _transfer
from gradientmail_torch._optimizers import TorchOptimizers


class TorchAdapter(Adapter):
    """Updates a module in place, on any device, so optimizers and compiled graphs stay valid.

    Names are those of ``state_dict()`` without the parts that ``torch.compile``, DDP and
    activation checkpointing add. The options take patterns: whole names with ``*`` for any text.

    Args:
        model: The module, wrapped or not.
        rename: New names to store, such as ``{"backbone.*": "encoder.*"}``, applied in order.
        transpose: The order of axes to store, such as ``{"*.c_attn.weight": (1, 0)}``.
        keep_local: Tensors that the run never sees.
        frozen: Buffers to compare between nodes and never send, such as quantized weights.
    """

    framework = "torch"
    _sharded: ClassVar[bool] = False

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        rename: Mapping[str, str] | None = None,
        transpose: Mapping[str, Sequence[int]] | None = None,
        keep_local: Patterns = (),
        frozen: Patterns = (),
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ConfigurationError(
                f"TorchAdapter takes a torch.nn.Module, not a {type(model).__qualname__}."
            )
        self._model = model
        self._map = TensorMap(
            rename=rename, transpose=transpose, keep_local=keep_local, frozen=frozen
        )
        self._map.check([slot.name for slot in _inventory.slots(model)])
        self._converted = bool(rename or transpose)
        self._places: dict[str, tuple[_inventory.Slot, Axes]] = {}
        self.schema()

    def schema(self) -> Schema:
        specs, places = [], {}
        found = list(_inventory.slots(self._model, sharded=self._sharded))
        for tied in _inventory.group_tied(found):
            if not self._map.is_local([slot.name for slot in tied]):
                spec, axes = self._map.describe(_inventory.inspect(tied))
                specs.append(spec)
                places[spec.name] = (tied[0], axes)
        schema = Schema(tuple(specs))
        _inventory.refuse_overlap([places[s.name][0] for s in specs if s.role == "trainable"])
        self._places = places
        return schema

    def snapshot(self, names: Sequence[str]) -> Mapping[str, TensorBytes]:
        return {
            name: TensorBytes.from_numpy(_transfer.as_numpy(self._stored(name).cpu()))
            for name in names
        }

    def apply(self, tensors: Mapping[str, TensorBytes]) -> None:
        for name, tensor in tensors.items():
            if tensor.shape != (shape := tuple(self._stored(name).shape)):
                raise ConfigurationError(f"{name!r} has the shape {shape}, not {tensor.shape}.")
        for name, tensor in tensors.items():
            _transfer.overwrite(self._stored(name), tensor.to_numpy())

    def read(self, targets: Mapping[Region, Floats]) -> Callable[[], None] | None:
        pending = [
            copy
            for region, target in targets.items()
            if (copy := _transfer.read(self._stored(region.name)[region.index], target))
        ]

        def complete() -> None:
            while pending:
                pending.pop()()

        return complete if pending else None

    def write(self, values: Mapping[Region, Floats], keep: float = 0.0) -> None:
        for region, flat in values.items():
            _transfer.write(self._stored(region.name)[region.index], flat, keep)

    def identities(self, names: Sequence[str]) -> Set[Hashable]:
        places = self._places
        slots = [places[name][0] for name in names if name in places]
        return {slot.place for slot in slots}

    def lora_scales(self) -> Mapping[str, float]:
        scales = _peft.scales(self._model)
        places = {name: slot.place for name, (slot, _) in self._places.items()}
        return {name: scales[place] for name, place in places.items() if place in scales}

    def export_forms(self) -> Mapping[str, Form]:
        frozen = {spec.name for spec in self.schema().parameters if spec.role == "frozen"}
        stored = {
            slot.place: Source.undoing(name, axes) for name, (slot, axes) in self._places.items()
        }
        found = list(_inventory.slots(self._model, sharded=self._sharded))
        sources = {
            slot.place: stored.get(tied[0].place)
            for tied in _inventory.group_tied(found)
            for slot in tied
        }
        return _forms.forms(self._model, sources, frozen, self._converted)

    def adapt_optimizers(self, optimizers: Sequence[object]) -> OptimizerAdapter:
        return TorchOptimizers(optimizers, self._names())

    def _names(self) -> dict[int, str]:
        """The stored name of each tensor, by its ``id``."""
        return {id(slot.tensor): name for name, (slot, _) in self._places.items()}

    def _stored(self, name: str) -> torch.Tensor:
        """A view of the tensor in its stored layout, outside autograd."""
        if name not in self._places:
            raise ConfigurationError(f"The model has no tensor that is stored as {name!r}.")
        slot, axes = self._places[name]
        return slot.values.detach().permute(axes)

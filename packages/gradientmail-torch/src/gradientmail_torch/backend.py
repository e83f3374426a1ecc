"""The kernels' array backend on torch."""

from typing import Any

import array_api_compat.torch
import torch
from numpy.typing import NDArray

from gradientmail.backends import Array, Backend, Namespace
from gradientmail_torch._transfer import as_numpy, as_tensor


class TorchBackend(Backend):
    """Runs merges and codecs on ``device``: by default the accelerator, or else the CPU."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        if device is None and torch.accelerator.is_available():
            device = torch.accelerator.current_accelerator()
        self._device = torch.device(device or "cpu")

    @property
    def xp(self) -> Namespace:
        return array_api_compat.torch

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return as_tensor(array).to(self._device)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return as_numpy(array.cpu())

"""The standard library's source as bytes, with every fourth file held out."""

import sysconfig
from pathlib import Path

import numpy as np
import torch

CONTEXT = 32
VOCABULARY = 128
_WINDOWS_A_FILE = 32
_SMALLEST_FILE = 2000


class Text:
    """``held_out`` has the shape (files, windows, bytes)."""

    def __init__(self) -> None:
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        sources = [path.read_text("utf-8", "replace").encode("ascii", "replace") for path in paths]
        files = [np.frombuffer(raw, np.uint8) for raw in sources if len(raw) >= _SMALLEST_FILE]
        self.train = np.concatenate([file for index, file in enumerate(files) if index % 4])
        self.held_out = torch.stack(
            [
                _windows(file, np.linspace(0, len(file) - CONTEXT - 1, _WINDOWS_A_FILE, dtype=int))
                for file in files[::4]
            ]
        )

    def batch(self, generator: np.random.Generator, *shape: int) -> torch.Tensor:
        """Random windows of ``CONTEXT + 1`` bytes to train on."""
        return _windows(self.train, generator.integers(len(self.train) - CONTEXT, size=shape))


def _windows(data: np.ndarray, starts: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(data[starts[..., None] + np.arange(CONTEXT + 1)].astype(np.int64))

"""Least squares, and a CNN on scikit-learn's digits."""

import functools
from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.quality.task import ModuleTask

_INPUTS, _OUTPUTS, _NOISE = 64, 16, 0.1


@dataclass(frozen=True, kw_only=True)
class LeastSquares(ModuleTask):
    """SGD on inputs whose scales differ tenfold. Held-out targets have no noise."""

    name = "least squares"
    fragments = 1
    batch = 8
    lr: float = 0.05

    def build(self):
        return nn.Linear(_INPUTS, _OUTPUTS, bias=False)

    def examples(self):
        return _linear_data(seed=1, size=200_000, noise=_NOISE)

    def held_out(self):
        inputs, targets = _linear_data(seed=2, size=36 * 64, noise=0.0)
        return list(zip(inputs.split(64), targets.split(64), strict=True))

    def loss(self, module, inputs, targets):
        return (module(inputs) - targets).square().sum(1).mean() / 2

    def optimizer(self, parameters):
        return torch.optim.SGD(parameters)


def _linear_data(seed: int, size: int, noise: float) -> tuple[torch.Tensor, torch.Tensor]:
    truth = torch.randn(_INPUTS, _OUTPUTS, generator=torch.Generator().manual_seed(0)) / 8
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, _INPUTS, generator=generator) * torch.logspace(-1, 0, _INPUTS)
    return inputs, inputs @ truth + noise * torch.randn(size, _OUTPUTS, generator=generator)


@dataclass(frozen=True, kw_only=True)
class Cnn(ModuleTask):
    """The model of ``examples/cnn``. Every fifth image is held out."""

    name = "cnn"
    fragments = 2
    batch = 8
    lr: float = 2e-3

    def build(self):
        return nn.Sequential(
            *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 10),
        )

    def examples(self):
        images, labels = _digits()
        kept = torch.arange(len(labels)) % 5 != 0
        return images[kept], labels[kept]

    def held_out(self):
        images, labels = _digits()
        return list(zip(images[::5].split(10), labels[::5].split(10), strict=True))

    def loss(self, module, images, labels):
        return nn.functional.cross_entropy(module(images), labels)


@functools.cache
def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    digits = load_digits()
    return torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)

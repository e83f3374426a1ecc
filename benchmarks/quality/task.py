"""What the benchmark asks of a task, and the parts that tasks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import nn

WARM_UP = 40


def schedule(step: int, share_done: float) -> float:
    """The factor on the learning rate: a warm-up, and a cosine decay to a tenth."""
    return min((step + 1) / WARM_UP, 0.55 + 0.45 * math.cos(math.pi * share_done))


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A model, its data and its inner optimizer, whose peak learning rate is ``lr``."""

    name: ClassVar[str]
    fragments: ClassVar[int] = 4
    lr: float

    @abstractmethod
    def start(
        self, seed: int, steps: int, learners: int, apart: bool
    ) -> tuple[Sequence[nn.Module], Iterator[Sequence[int]]]:
        """The models, and an iterator that takes a step of each and yields their samples.

        Every step draws one batch for each learner. If they are not ``apart``, one model trains on
        all of those batches.
        """

    @abstractmethod
    def score(self, module: nn.Module) -> list[float]:
        """The loss on each group of held-out examples."""


class ModuleTask(Task):
    """A task whose learners take their steps one after the other."""

    batch: ClassVar[int]

    @abstractmethod
    def build(self) -> nn.Module:
        """A model, drawn from torch's global generator."""

    @abstractmethod
    def examples(self) -> tuple[torch.Tensor, ...]:
        """The training set, as tensors with one row for each example."""

    @abstractmethod
    def held_out(self) -> Sequence[tuple[torch.Tensor, ...]]:
        """Groups of examples, in the same form."""

    @abstractmethod
    def loss(self, module: nn.Module, *batch: torch.Tensor) -> torch.Tensor:
        """The mean loss of some examples."""

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, betas=(0.9, 0.99), fused=True)

    def start(self, seed, steps, learners, apart):
        modules = []
        for _ in range(learners if apart else 1):
            torch.manual_seed(seed)
            modules.append(self.build())
        return modules, self._train(modules, np.random.default_rng(seed), steps, learners)

    @torch.no_grad()
    def score(self, module):
        return [self.loss(module.eval(), *group).item() for group in self.held_out()]

    def _train(self, modules, generator, steps, learners):
        examples = self.examples()
        optimizers = [
            self.optimizer([p for p in module.parameters() if p.requires_grad])
            for module in modules
        ]
        for step in range(steps):
            drawn = generator.integers(len(examples[0]), size=learners * self.batch)
            batches = torch.from_numpy(drawn).view(len(modules), -1)
            for module, optimizer, rows in zip(modules, optimizers, batches, strict=True):
                optimizer.param_groups[0]["lr"] = self.lr * schedule(step, step / steps)
                optimizer.zero_grad()
                self.loss(module, *(tensor[rows] for tensor in examples)).backward()
                optimizer.step()
            yield [self.batch] * len(modules)

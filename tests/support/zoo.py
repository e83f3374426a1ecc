"""Small problems of many kinds, on each of which some outer step does harm."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


def constant(share_done):
    return 1.0


def cosine_to_zero(share_done):
    return (1 + math.cos(math.pi * share_done)) / 2


def warm_up_and_decay(share_done):
    return min(0.01 + 10 * share_done, 1 - share_done)


def sgd(lr, momentum=0.0):
    return lambda parameters: torch.optim.SGD(parameters, lr, momentum)


def adam(lr):
    return lambda parameters: torch.optim.Adam(parameters, lr, betas=(0.9, 0.99))


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model learns to give a teacher's outputs. Its error is 1 before training.

    Attributes:
        student: Builds the model. So does ``teacher``. Both draw from torch's global generator.
        inputs: Draws so many inputs from a generator.
        noise: On the teacher's outputs, in training only.
        classes: The outputs are logits, and training sees one class that is drawn from them.
    """

    student: Callable[[], nn.Module]
    teacher: Callable[[], nn.Module]
    optimizer: Callable
    inputs: Callable = lambda count, generator: torch.randn(count, 32, generator=generator)
    schedule: Callable[[float], float] = constant
    noise: float = 0.0
    classes: bool = False

    def trainee(self, number, steps):
        """A model, and its steps on the data of the learner with this number."""
        model, teacher = self._models()
        generator = torch.Generator().manual_seed(100 + number)

        def train():
            optimizer = self.optimizer(model.parameters())
            rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: self.schedule(n / steps))
            for _ in range(steps):
                inputs = self.inputs(16, generator)
                optimizer.zero_grad()
                self._loss(model(inputs), teacher(inputs), generator).backward()
                optimizer.step()
                rates.step()
                yield

        return model, train()

    @torch.no_grad()
    def error(self, model):
        untrained, teacher = self._models()
        inputs = self.inputs(1024, torch.Generator().manual_seed(1))

        def distance(outputs):
            if not self.classes:
                return functional.mse_loss(outputs, teacher(inputs))
            wanted = teacher(inputs).softmax(-1)
            return functional.kl_div(outputs.log_softmax(-1), wanted, reduction="batchmean")

        return float(distance(model(inputs)) / distance(untrained(inputs)))

    def _models(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.student(), self.teacher().requires_grad_(False)

    def _loss(self, outputs, wanted, generator):
        if self.classes:
            labels = torch.multinomial(wanted.softmax(-1), 1, generator=generator)
            return functional.cross_entropy(outputs, labels[:, 0])
        noisy = wanted + self.noise * torch.randn(wanted.shape, generator=generator)
        return (outputs - noisy).square().sum(-1).mean() / 2


class Linear(nn.Module):
    """It computes in float32, whatever its weights are kept in."""

    def __init__(self, weight, mask=1.0):
        super().__init__()
        self.weight = nn.Parameter(weight * mask)
        self.mask = mask

    def forward(self, inputs):
        return inputs @ (self.weight.float() * self.mask).T


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.RNN(4, width, batch_first=True)
        self.head = nn.Linear(width, 4)

    def forward(self, inputs):
        return self.head(self.cell(inputs.view(-1, 8, 4))[0][:, -1])


class Adapted(nn.Module):
    """LoRA of rank 4 on a frozen network, which is the same in every instance."""

    def __init__(self, scale=0.0, width=256):
        super().__init__()
        self.down = nn.Linear(width, 4, bias=False)
        self.up = Linear(scale * torch.randn(width, 4))
        with torch.random.fork_rng():
            torch.manual_seed(1)
            layers = nn.Linear(32, width), nn.Linear(width, width), nn.Linear(width, 16)
        self.frozen = nn.ModuleList(layers).requires_grad_(False)

    def forward(self, inputs):
        first, adapted, last = self.frozen
        hidden = first(inputs)
        return 8 * last(torch.tanh(adapted(hidden) + self.up(self.down(hidden))))


def zeros(rows=24, dtype=torch.float32, mask=1.0):
    return lambda: Linear(torch.zeros(rows, 32, dtype=dtype), mask)


def dense(rows=24, scale=0.2, mask=1.0):
    return lambda: Linear(scale * torch.randn(rows, 32), mask)


def of_rank(rank):
    return lambda: Linear(torch.randn(24, rank) @ torch.randn(rank, 32) / 6)


def factors():
    """As in LoRA, the second starts at zero."""
    return nn.Sequential(Linear(torch.randn(4, 32) / 6), Linear(torch.zeros(24, 4)))


def perceptron(width):
    return lambda: nn.Sequential(nn.Linear(32, width), nn.Tanh(), nn.Linear(width, 8))


def table():
    return nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 8))


def of_unlike_scales(count, generator):
    return torch.randn(count, 32, generator=generator) * torch.logspace(-1.5, 0, 32)


def words(count, generator):
    """The first are common and the last are rare."""
    return (200 * torch.rand(count, generator=generator) ** 3).long()


PRUNED = torch.rand(24, 32, generator=torch.Generator().manual_seed(0)) < 0.1

ZOO = {
    "momentum": Problem(student=zeros(), teacher=dense(), optimizer=sgd(0.01, 0.9)),
    "high rate": Problem(student=zeros(), teacher=dense(), optimizer=sgd(0.4), noise=0.05),
    "low rate": Problem(student=zeros(), teacher=dense(), optimizer=sgd(0.002), noise=0.1),
    "ill-conditioned": Problem(
        student=zeros(),
        teacher=dense(),
        optimizer=sgd(0.01, 0.9),
        inputs=of_unlike_scales,
        noise=0.1,
    ),
    "rank 1": Problem(student=zeros(), teacher=of_rank(1), optimizer=sgd(0.02)),
    "factors": Problem(
        student=factors, teacher=of_rank(3), optimizer=adam(0.01), schedule=warm_up_and_decay
    ),
    "adapter": Problem(
        student=Adapted,
        teacher=lambda: Adapted(scale=0.6),
        optimizer=adam(0.01),
        schedule=cosine_to_zero,
        noise=0.5,
    ),
    "masked": Problem(student=zeros(mask=PRUNED), teacher=dense(mask=PRUNED), optimizer=sgd(0.01)),
    "schedule to zero": Problem(
        student=zeros(), teacher=dense(), optimizer=adam(0.02), schedule=cosine_to_zero, noise=1.0
    ),
    "half precision": Problem(
        student=zeros(dtype=torch.bfloat16), teacher=dense(), optimizer=sgd(0.03), noise=0.1
    ),
    "softmax": Problem(
        student=zeros(10), teacher=dense(10, scale=0.5), optimizer=sgd(0.05, 0.9), classes=True
    ),
    "perceptron": Problem(
        student=perceptron(32), teacher=perceptron(12), optimizer=sgd(0.05, 0.9), noise=0.05
    ),
    "recurrent": Problem(
        student=lambda: Recurrent(24),
        teacher=lambda: Recurrent(8),
        optimizer=adam(0.005),
        schedule=cosine_to_zero,
        noise=0.05,
    ),
    "rare words": Problem(student=table, teacher=table, optimizer=adam(0.03), inputs=words),
}

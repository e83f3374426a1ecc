"""Layers that hold each kind of state, and random models that are made of them.

Every part maps ``WIDTH`` features to as many. ``options`` are what a user would give its adapter,
and ``after_step`` is what the training loop would do for it.
"""

import copy
import random

import torch
from torch import nn
from torch.ao import quantization

from gradientmail_torch import TorchAdapter

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Part(nn.Module):
    options = ()

    def __init__(self, inner=None):
        super().__init__()
        self.inner = linear() if inner is None else inner

    def forward(self, x):
        return self.inner(x)

    def after_step(self, step):
        pass


class Normalized(Part):
    def __init__(self):
        super().__init__(nn.Sequential(linear(), nn.BatchNorm1d(WIDTH, momentum=0.5)))


class Spectral(Part):
    def __init__(self):
        super().__init__(nn.utils.parametrizations.spectral_norm(linear()))


class OldSpectral(Part):
    def __init__(self):
        super().__init__(nn.utils.spectral_norm(linear()))


class Quantizing(Part):
    """Its observers start with infinities, and give their buffers a shape at the first batch."""

    def __init__(self):
        layers = nn.Sequential(linear())
        layers.qconfig = quantization.QConfig(
            activation=quantization.default_fused_act_fake_quant,
            weight=quantization.default_fused_per_channel_wt_fake_quant,
        )
        super().__init__(quantization.prepare_qat(layers))


class Router(Part):
    """A bias that sums up its corrections, in bfloat16."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(WIDTH, dtype=torch.bfloat16))

    def forward(self, x):
        scores = self.inner(x) + self.bias
        if self.training:
            self.bias = self.bias - 0.01 * scores.detach().mean(0).sign().bfloat16()
        return scores


class Queue(Part):
    """A ring of past inputs, with a pointer that wraps, and a countdown."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ring", torch.zeros(5, WIDTH))
        self.register_buffer("pointer", torch.tensor(0))
        self.register_buffer("left", torch.tensor([1000], dtype=torch.int32))

    def forward(self, x):
        if self.training:
            self.ring[self.pointer] = x.detach().mean(0)
            self.pointer.add_(1).remainder_(len(self.ring))
            self.left -= 1
        return self.inner(x) + self.ring[self.pointer] + self.left / 1000


class Bank(Part):
    """A memory that gains a row at every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, WIDTH))

    def forward(self, x):
        if self.training:
            self.rows = torch.cat([self.rows, x.detach().mean(0, keepdim=True)])
        return self.inner(x) + self.rows.sum(0) / 10


class Masked(Part):
    """A mask whose minus infinity comes and moves, and a minimum that is reset to infinity."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(WIDTH))
        self.register_buffer("least", torch.tensor(torch.inf, dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.least = self.least.minimum(x.detach().min())
        return (self.inner(x) + self.mask).softmax(-1) + self.least.clamp(-1, 1).float()

    def after_step(self, step):
        self.mask.zero_()[step // 3 % WIDTH] = -torch.inf
        if step % 5 == 0:
            self.least.fill_(torch.inf)


class Taught(Part):
    options = (("buffers", "teacher.*"),)

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.inner).requires_grad_(False)

    def forward(self, x):
        return self.inner(x) + self.teacher(x)

    def after_step(self, step):
        for slow, fast in zip(self.teacher.parameters(), self.inner.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.2)


class Toggled(Part):
    def after_step(self, step):
        self.inner.weight.requires_grad_(step % 2 == 0)
        self.inner.bias.requires_grad_(step % 2 == 1)


class Thawing(Part):
    options = (("trainable", "inner.*"),)

    def __init__(self):
        super().__init__(linear().requires_grad_(False))

    def after_step(self, step):
        self.inner.requires_grad_(step >= 6)


class Based(Part):
    """A frozen base in float8, which every node has."""

    def __init__(self):
        super().__init__()
        base = torch.linspace(-1, 1, WIDTH * WIDTH).view(WIDTH, WIDTH).to(torch.float8_e4m3fn)
        self.base = nn.Parameter(base, requires_grad=False)

    def forward(self, x):
        return self.inner(x) + x @ self.base.float()


class Fourier(Part):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.complex64))
        self.register_buffer("phase", torch.ones((), dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(self.inner(x)) * self.filter * self.phase)

    def after_step(self, step):
        self.phase = self.phase * (0.99 + 0.1j)


class Scheduled(Part):
    """Extra state of mixed kinds, which changes its length."""

    def __init__(self):
        super().__init__()
        self.state = {"phase": "warm", "gains": [], "shift": None}

    def forward(self, x):
        gain = 1 + sum(self.state["gains"]) + (self.state["phase"] == "late")
        shift = self.state["shift"]
        return gain * self.inner(x) + (0 if shift is None else shift)

    def after_step(self, step):
        self.state["gains"].append(1 / (step + 50))
        self.state["shift"] = self.inner.bias.detach().clone()
        self.state["phase"] = "late" if step > 8 else "warm"

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Scaled(Part):
    """Extra state that is one tensor."""

    def __init__(self):
        super().__init__()
        self.scale = torch.ones(WIDTH)

    def forward(self, x):
        return self.scale * self.inner(x)

    def after_step(self, step):
        self.scale = self.scale * 0.98

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


PARTS = tuple(Part.__subclasses__())


class Stack(nn.Module):
    """Parts in a row, and a head. The kinds of the parts follow from ``seed``."""

    def __init__(self, seed=0, kinds=None):
        super().__init__()
        if kinds is None:
            # Consecutive seeds cover every kind.
            kinds = [PARTS[seed % len(PARTS)], *random.Random(seed).choices(PARTS, k=3)]
            random.Random(seed).shuffle(kinds)
        self.parts = nn.ModuleList(kind() for kind in kinds)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        for part in self.parts:
            x = part(x).tanh()
        return self.head(x)

    def options(self):
        found = {}
        for index, part in enumerate(self.parts):
            for option, pattern in part.options:
                found.setdefault(option, []).append(f"parts.{index}.{pattern}")
        return found

    def adapter(self):
        return TorchAdapter(self, **self.options())

    def learn(self, step, data_seed=0):
        """One step of SGD, and then whatever the parts do between steps. Gives the loss."""
        generator = torch.Generator().manual_seed(1000 * data_seed + step)
        x = torch.randn(16, WIDTH, generator=generator)
        loss = (self.train()(x) - x[:, :1].tanh()).square().mean()
        self.zero_grad()
        loss.backward()
        torch.optim.SGD(self.parameters(), 0.1).step()
        for part in self.parts:
            part.after_step(step)
        return loss.item()

    @torch.no_grad()
    def outputs(self):
        """In eval mode. A copy is evaluated, as observers go on observing."""
        clone = Stack(kinds=[type(part) for part in self.parts])
        for own, other in zip(self.parts, clone.parts, strict=True):
            if isinstance(own, Bank):
                other.rows = own.rows
        clone.load_state_dict(copy.deepcopy(self.state_dict()))
        return clone.eval()(torch.linspace(-2, 2, 8 * WIDTH).view(8, WIDTH).cos())

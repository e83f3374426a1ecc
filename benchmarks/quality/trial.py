"""One training run, from a seed to the held-out loss of each file."""

import dataclasses
import functools
import itertools
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

import gradientmail as gm
from benchmarks.quality.fleet import Fleet
from benchmarks.quality.links import Story, play
from benchmarks.quality.model import Copies
from benchmarks.quality.text import Text

LEARNERS, BATCH = 4, 8
WARM_UP, DELAY = 40, 6
CADENCE = {"sync_every": 24, "fragments": 4}


@dataclass(frozen=True)
class Trial:
    """What to train.

    Attributes:
        method: ``sessions``, ``data parallel`` or ``alone``. All draw the same samples.
        settings: Where the run's ``DiLoCo`` differs from ``CADENCE`` and the defaults.
        delay: The steps between a delta and its commit.
        batches: The windows that each learner trains on in a step.
        lr: The peak learning rate of AdamW.
        stories: If given, these machines take part, under the simulator's clock.
    """

    steps: int
    method: str = "sessions"
    settings: Mapping[str, object] = field(default_factory=dict)
    delay: int = DELAY
    batches: tuple[int, ...] = (BATCH,) * LEARNERS
    lr: float = 3e-3
    stories: tuple[Story, ...] = ()

    @property
    def algorithm(self) -> gm.DiLoCo:
        return gm.DiLoCo(**{**CADENCE, **self.settings})

    def key(self, seed: int) -> str:
        """Names the result. Defaults are spelled out, so none outlives a change of them."""
        parts: dict[str, object] = {"method": self.method, "steps": self.steps, "seed": seed}
        parts["lr"] = self.lr
        if self.method == "sessions":
            parts |= {"delay": self.delay, "batches": self.batches, **self.algorithm.to_dict()}
        if self.stories:
            parts["stories"] = [dataclasses.astuple(story) for story in self.stories]
        text = " ".join(f"{name}={json.dumps(value)}" for name, value in parts.items())
        return text.replace('"', "").replace(", ", ",")

    def run(self, text: Text, seed: int) -> dict[str, object]:
        """Train, and score the final model."""
        began, together = time.process_time(), self.method == "sessions"
        model = Copies(LEARNERS if together else 1, seed)
        result: dict[str, object] = {}
        if self.stories:
            training = functools.partial(self.train_one, text, seed)
            mailbox = play(
                self.stories, self.algorithm, self.steps, lambda: Copies(1, seed), training
            )
            gm.load((model := Copies(1, seed)).module(0), mailbox)
        elif together:
            modules = [model.module(index) for index in range(LEARNERS)]
            fleet = Fleet(modules, self.algorithm, self.delay)
            for _ in self.train(model, text, seed):
                fleet.step(self.batches)
            rounds = fleet.close()
            model = Copies(1, seed)
            gm.load(model.module(0), fleet.mailbox)
            size = sum(weight.numel() for weight in model.weights.values())
            cycles = len(rounds) / self.algorithm.fragments
            sent = sum(record.participants[0].size for record in rounds)
            result["delta_bytes_per_parameter"] = round(sent / cycles / size, 3)
        else:
            for _ in self.train(model, text, seed):
                pass
        with torch.no_grad():
            losses = [round(model.losses(file[None]).mean().item(), 4) for file in text.held_out]
        return result | {"cpu_seconds": round(time.process_time() - began, 1), "losses": losses}

    def train(self, model: Copies, text: Text, seed: int):
        """Yields after each step. AdamW works value by value, so the copies stay independent."""
        optimizer = torch.optim.AdamW(model.weights.values(), betas=(0.9, 0.99), fused=True)
        generator, batches = np.random.default_rng(seed), torch.tensor(self.batches)[:, None]
        shares = (torch.arange(BATCH) < batches) / batches
        for step in range(self.steps):
            decay = 0.55 + 0.45 * math.cos(math.pi * step / self.steps)
            optimizer.param_groups[0]["lr"] = self.lr * min((step + 1) / WARM_UP, decay)
            windows = text.batch(generator, LEARNERS, BATCH)
            if self.method == "sessions":
                loss = (model.losses(windows) * shares).sum()
            else:
                ours = windows[0] if self.method == "alone" else windows.flatten(0, 1)
                loss = model.losses(ours[None]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield

    def train_one(self, text: Text, seed: int, model: Copies, number: int, clock):
        """One machine. It warms up by its own steps, and decays by the run's clock."""
        optimizer = torch.optim.AdamW(model.weights.values(), betas=(0.9, 0.99), fused=True)
        generator = np.random.default_rng([seed, number])
        for step in itertools.count():
            decay = 0.55 + 0.45 * math.cos(math.pi * min(clock() / self.steps, 1))
            optimizer.param_groups[0]["lr"] = self.lr * min((step + 1) / WARM_UP, decay)
            optimizer.zero_grad()
            model.losses(text.batch(generator, 1, BATCH)).mean().backward()
            optimizer.step()
            yield

"""One training run, from a seed to the held-out losses."""

import dataclasses
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import threadpoolctl
import torch

import gradientmail as gm
from benchmarks.quality.fleet import Fleet
from benchmarks.quality.gpt_task import Gpt
from benchmarks.quality.links import Story, play
from benchmarks.quality.task import Task
from gradientmail.algorithms.auto import choose

SYNC_EVERY, DELAY = 24, 6


@dataclass(frozen=True)
class Trial:
    """What to train.

    Attributes:
        kind: ``gm.Auto`` or ``gm.DiLoCo``. Without one, a single model trains on the batches of all
            the learners: that is data-parallel training, or with one learner a machine alone.
        settings: Those that are named, besides the interval and the fragments.
        delay: The steps between a delta and its commit.
        stories: If given, these machines take part, under the simulator's clock.
    """

    steps: int
    kind: type | None = None
    task: Task = field(default_factory=Gpt)
    learners: int = 4
    settings: Mapping[str, object] = field(default_factory=dict)
    delay: int = DELAY
    stories: tuple[Story, ...] = ()

    @property
    def named(self) -> dict[str, object]:
        return {"sync_every": SYNC_EVERY, "fragments": self.task.fragments, **self.settings}

    def key(self, seed: int) -> str:
        """Names the result. Every choice is spelled out, so none outlives a change of it."""
        parts = {"task": self.task.name, **vars(self.task), "steps": self.steps, "seed": seed}
        if self.stories:
            parts["stories"] = [dataclasses.astuple(story) for story in self.stories]
        else:
            parts["learners"] = self.learners
        if self.kind:
            parts |= {"delay": self.delay, **choose(self.kind(**self.named), 1).to_dict()}
        text = " ".join(f"{name}={json.dumps(value)}" for name, value in parts.items())
        return text.replace('"', "").replace(", ", ",")

    def run(self, seed: int) -> dict[str, object]:
        """Train, and score the final model."""
        began = time.process_time()
        modules, training = self.task.start(seed, self.steps, self.learners, bool(self.kind))
        if self.stories:
            mailbox = play(self.stories, self.kind(**self.named), self.steps, self.task, seed)
            gm.load(modules[0], mailbox)
        elif self.kind:
            fleet = Fleet(modules, self.kind, self.named, self.delay)
            for samples in training:
                fleet.step(samples)
            fleet.close()
            gm.load(modules[0], fleet.mailbox)
        else:
            for _ in training:
                pass
        losses = [float(f"{loss:.5g}") for loss in self.task.score(modules[0])]
        return {"cpu_seconds": round(time.process_time() - began, 1), "losses": losses}


def train(trial: Trial, seed: int) -> dict[str, object]:
    """One trial, on one thread."""
    torch.set_num_threads(1)
    logging.getLogger("gradientmail").setLevel(logging.ERROR)
    with threadpoolctl.threadpool_limits(1):
        return trial.run(seed)

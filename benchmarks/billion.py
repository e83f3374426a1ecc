"""Two real nodes of a billion bfloat16 parameters each, and a third process that loads the result.

Each trains a residual MLP with SGD on one core, with a spill folder and ``backend="numba"``. The
mailbox is a folder. It needs about 8 GB of memory and 40 GB of temporary disk.
"""

import logging
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import gradientmail as gm
from benchmarks.memory import Peak

WIDTH, DEPTH, FRAGMENTS, CYCLES = 4096, 60, 32, 2
PARAMETERS = WIDTH * WIDTH * DEPTH


class Residual(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        scale = (WIDTH * DEPTH) ** -0.5
        self.layers = nn.ParameterList(
            (torch.rand(WIDTH, WIDTH) - 0.5).mul_(scale).bfloat16() for _ in range(DEPTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.layers:
            x = x + nn.functional.linear(x.tanh(), weight)
        return x


def measure() -> dict[str, object]:
    """Times are in seconds, and memory is anonymous and beyond the model."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, spawn.Pool(2, maxtasksperchild=1) as pool:
        founder, joiner = pool.starmap(_node, [(Path(folder), index) for index in (0, 1)], 1)
        loader = pool.apply(_load, (Path(folder),))
    return {"parameters": PARAMETERS, "founder": founder, "joiner": joiner, "loader": loader}


def _loss(model: nn.Module, seed: int) -> torch.Tensor:
    """Every learner sees other noise around one input, which the model should take to zero."""
    center = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
    return model((center + 0.3 * noise).bfloat16()[None]).float().square().mean()


def _node(folder: Path, index: int) -> dict[str, float]:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    model = Residual(seed=index)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(_descend)
    while index and not (folder / "run" / "manifest.json").exists():
        time.sleep(0.1)
    algorithm = gm.DiLoCo(sync_every=FRAGMENTS, fragments=FRAGMENTS, codec="int8")
    options = gm.Options(spill=folder / f"spill-{index}")
    began = time.perf_counter()
    with Peak() as peak:
        with gm.Session(
            model, mailbox=folder / "run", algorithm=algorithm, options=options, backend="numba"
        ) as session:
            joining = time.perf_counter() - began
            with torch.no_grad():
                first_loss = _loss(model, seed=1).item()
            session.wait_for(learners=2)
            began, steps, held = time.perf_counter(), 0, 0.0
            while session.progress.rounds < CYCLES * FRAGMENTS:
                loss = _loss(model, seed=2 + 2 * steps + index)
                loss.backward()
                entered = time.perf_counter()
                session.step(loss=loss)
                held += time.perf_counter() - entered
                steps += 1
            trained = time.perf_counter()
        closing = time.perf_counter() - trained
    return {
        "joining": joining,
        "cycle": (trained - began) / CYCLES,
        "held_per_cycle": held / CYCLES,
        "closing": closing,
        "steps": steps,
        "bytes_per_parameter": peak.growth / PARAMETERS,
        "held_out_loss": first_loss,
    }


@torch.no_grad()
def _descend(weight: torch.Tensor) -> None:
    """SGD on each gradient as it is made, so that no whole model of them is held."""
    weight.sub_(weight.grad, alpha=0.002)
    weight.grad = None


@torch.no_grad()
def _load(folder: Path) -> dict[str, float]:
    model = Residual(seed=2)
    began = time.perf_counter()
    with Peak() as peak:
        gm.load(model, folder / "run")
    return {
        "loading": time.perf_counter() - began,
        "bytes_per_parameter": peak.growth / PARAMETERS,
        "held_out_loss": _loss(model, seed=1).item(),
    }

"""LoRA on distilgpt2 through TRL, with its default three epochs: alone, and shared by a fleet.

Each learner is a process with the callback. They share this machine's cores, so only the held-out
loss is compared.
"""

import logging
import multiprocessing
import statistics
import tempfile
from collections.abc import Iterable

import torch

from benchmarks.quality.pretrained_tasks import Lora
from gradientmail import inspection

ROWS = 500
FLEETS = (2, 4)
SEEDS = (0, 1, 2)
LEARNING_RATE = 1e-3


def measure() -> dict[str, object]:
    """The plain trainer, and each fleet. A seed draws the rows and the adapter's first weights."""
    with multiprocessing.get_context("spawn").Pool(len(SEEDS)) as pool:
        alone = pool.starmap(_train, [(seed, "", 1, True) for seed in SEEDS], chunksize=1)
    figures = {"one machine": _by_seed({"loss": loss} for loss in alone)}
    for learners in FLEETS:
        runs = (_share(seed, learners, loss) for seed, loss in zip(SEEDS, alone, strict=True))
        figures[f"{learners} learners"] = _by_seed(runs)
    return figures


def _by_seed(runs: Iterable[dict[str, float]]) -> dict[str, object]:
    """The means, and each seed's figures."""
    named = {f"seed {seed}": run for seed, run in zip(SEEDS, runs, strict=True)}
    each = list(named.values())
    return {name: statistics.fmean(run[name] for run in each) for name in each[0]} | named


def _share(seed: int, learners: int, alone: float) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as url,
        multiprocessing.get_context("spawn").Pool(learners) as pool,
    ):
        arguments = [(seed, url, learners, number == 0) for number in range(learners)]
        loss = pool.starmap(_train, arguments, chunksize=1)[0]
        status = inspection.status(url)
    return {
        "loss": loss,
        "loss ratio": loss / alone,
        "steps": status.steps,
        "cycles": status.rounds / status.fragments,
    }


def _train(seed: int, url: str, learners: int, scores: bool) -> float | None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from gradientmail_torch.huggingface import GradientMailCallback

    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task = Lora()
    (windows,) = task.examples()
    rows = windows[torch.randperm(len(windows))[:ROWS]]
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            learning_rate=LEARNING_RATE,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        data = Dataset.from_dict({"input_ids": rows.tolist()})
        trainer = SFTTrainer(task.build(), config, train_dataset=data)
        if learners > 1:
            callback = GradientMailCallback(trainer, mailbox=url, learners=learners)
            trainer.add_callback(callback)
        trainer.train()
    return float(torch.tensor(task.score(trainer.model)).mean()) if scores else None

"""Runs every Python block of the manual, in a namespace that holds what its page assumes."""

import contextlib
import functools
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gradientmail as gm
from gradientmail import inspection, steering

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("packages/*/README.md")),
]
BLOCKS = {
    f"{page.relative_to(ROOT)}:{number}": block
    for page in PAGES
    for number, block in enumerate(
        re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S)
    )
}


def train(model, batch):
    loss = model(batch).square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.zero_grad()
    return loss


def in_a_session(names, stack):
    model, session = names["model"], gm.Session(names["model"], mailbox="joined")
    stack.enter_context(session)
    names["optimizer"] = torch.optim.SGD(model.parameters())
    names |= {
        "session": session,
        "evaluate": lambda model: 0.5,
        "urls": ["b", "a"],
        "all_shards": range(8),
    }
    names |= {"download": str, "read": lambda path: names["data"]}


def with_an_optimizer(names, stack):
    names |= {"optimizer": torch.optim.SGD(names["model"].parameters()), "torch": torch}
    names |= {"schedule": float, "draw": lambda generator: torch.rand(4, 2, generator=generator)}


def after_a_run(names, stack):
    with gm.Session(names["model"], mailbox="bucket/run") as session:
        session.step()
    inspection.export("bucket/run", "model.safetensors")


def after_a_stop(names, stack):
    after_a_run(names, stack)
    steering.stop("bucket/run")
    names["evaluate"] = lambda model: 0.5


def after_a_pin(names, stack):
    after_a_run(names, stack)
    inspection.pin("bucket/run", "best")


def with_an_export(names, stack):
    import mlx.nn

    after_a_run(names, stack)
    names["model"].load_weights = mlx.nn.Linear(2, 1).load_weights


def in_mlx(names, stack):
    import mlx.core as mx
    import mlx.nn as nn
    import mlx.optimizers

    names |= {"mx": mx, "nn": nn, "model": nn.Linear(2, 1), "data": [mx.ones((4, 2))] * 3}
    names |= {"optimizer": mlx.optimizers.SGD(0.1), "loss_of": lambda m, x: m(x).square().mean()}
    names["session"] = stack.enter_context(gm.Session(names["model"], mailbox="joined"))


def with_mlx_lora(names, stack):
    import mlx.nn as nn
    from mlx_lm.tuner.lora import LoRALinear

    names["model"] = nn.Sequential(LoRALinear(4, 4, r=2))
    stack.callback(lambda: names["session"].close())


def with_a_trainer(names, stack):
    import transformers

    from gradientmail_torch.huggingface import GradientMailCallback

    names["GradientMailCallback"] = GradientMailCallback
    arguments = transformers.TrainingArguments("out", report_to=[], use_cpu=True)
    names["trainer"] = transformers.Trainer(names["model"], arguments)


def with_lightning(names, stack):
    import lightning

    names["lightning"] = lightning


def in_a_process_group(names, stack):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    stack.callback(torch.distributed.destroy_process_group)
    names["DistributedDataParallel"] = torch.nn.parallel.DistributedDataParallel


def after_the_first_preflight(names, stack):
    exec(BLOCKS["docs/verification.md:0"], names)


# The first clue that a block contains decides what is prepared for it.
CLUES = {
    "mx.compile": in_mlx,
    "lora_a": with_mlx_lora,
    "trainer.add_callback": with_a_trainer,
    "lightning": with_lightning,
    "Island": in_a_process_group,
    "load_weights": with_an_export,
    "gm.follow": after_a_stop,
    "steering.": after_a_run,
    "inspection.pin": after_a_run,
    'round="best"': after_a_pin,
    "Reference.load": after_the_first_preflight,
    "gm.Budget": with_an_optimizer,
    "optimizer=optimizer": with_an_optimizer,
    "gm.Session(": lambda names, stack: None,
    "session": in_a_session,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_the_manual_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    names = {
        "__name__": __name__,
        "gm": gm,
        "safetensors": safetensors,
        "partial": functools.partial,
    }
    names |= {"model": torch.nn.Linear(2, 1), "data": [torch.ones(4, 2)] * 3, "train": train}
    with contextlib.ExitStack() as stack:
        if clue := next((clue for clue in CLUES if clue in BLOCKS[name]), None):
            CLUES[clue](names, stack)
        # A folder stands in for the reader's bucket.
        exec(
            compile(
                BLOCKS[name].replace('"s3://bucket', '"bucket'), name, "exec", dont_inherit=True
            ),
            names,
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]

"""A learner that can be ended at any moment and started again, also on a fresh disk.

The run keeps the weights, the progress and this learner's optimizer.
"""

import argparse
import math

import torch
from torch import nn

import gradientmail as gm

BATCH, PEAK_RATE, REPORT_EVERY = 16, 1e-2, 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mailbox", help="a folder, or a URL such as s3://bucket/run")
parser.add_argument("--id", required=True, help="this learner's name in the run")
parser.add_argument("--budget", type=int, default=2000, help="steps, over all learners")
options = parser.parse_args()

model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
held_out = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))


def loss_of(inputs):
    return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))


def learning_rate(session) -> float:
    """From the run's progress, so a late or restarted node is where the others are."""
    return PEAK_RATE * (1 + math.cos(math.pi * session.share_done)) / 2


def optimizer_steps() -> int:
    """Also those of earlier processes, as far as their state was saved."""
    return max((int(state["step"]) for state in optimizer.state.values()), default=0)


def report(session) -> None:
    with session.committed(), torch.no_grad():
        loss = loss_of(held_out).item()
    print(
        f"optimizer step {optimizer_steps()}, run step {session.progress.steps},"
        f" rate {learning_rate(session):.6f}, held-out {loss:.6f}",
        flush=True,
    )


with gm.Session(
    model,
    mailbox=options.mailbox,
    # These steps are much faster than commits. The limit lets the commits keep up.
    algorithm=gm.Auto(sync_every=40, overlap_steps=30),
    learner_id=options.id,
    budget=gm.Budget(steps=options.budget),
    optimizer=optimizer,
) as session:
    data = torch.Generator().manual_seed(session.seed)
    report(session)
    while not session.finished:
        optimizer.param_groups[0]["lr"] = learning_rate(session)
        loss = loss_of(torch.randn(BATCH, 4, generator=data))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        session.step(samples=BATCH, loss=loss)
        if optimizer_steps() % REPORT_EVERY == 0:
            report(session)

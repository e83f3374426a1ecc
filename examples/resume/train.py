"""A learner that can be killed at any moment and started again with the same command.

The run keeps the weights and the progress. This node keeps its optimizer and its place in the data.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

import gradientmail as gm

BATCH, PEAK_RATE, SAVE_EVERY = 16, 1e-2, 50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mailbox", help="a folder, or a URL such as s3://bucket/run")
parser.add_argument("--id", required=True, help="this learner's name in the run")
parser.add_argument("--state", type=Path, required=True, help="a file for this node's own state")
parser.add_argument("--budget", type=int, default=2000, help="steps, over all learners")
options = parser.parse_args()

model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
data, position = torch.Generator(), 0
data.seed()
held_out = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
if options.state.exists():
    state = torch.load(options.state, weights_only=True)
    optimizer.load_state_dict(state["optimizer"])
    data.set_state(state["data"])
    position = state["position"]


def loss_of(inputs):
    return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))


def learning_rate(session) -> float:
    """From the run's steps, so a late or restarted node is where the others are."""
    return PEAK_RATE * (1 + math.cos(math.pi * min(session.progress.steps / options.budget, 1))) / 2


def save() -> None:
    state = {"optimizer": optimizer.state_dict(), "data": data.get_state(), "position": position}
    # Renaming is atomic, so a kill in mid-write leaves the previous state.
    torch.save(state, partial := options.state.with_suffix(".partial"))
    partial.replace(options.state)


def report(session) -> None:
    with session.committed(), torch.no_grad():
        loss = loss_of(held_out).item()
    steps, rate = session.progress.steps, learning_rate(session)
    print(f"batch {position}, run step {steps}, rate {rate:.6f}, held-out {loss:.6f}", flush=True)


# These steps are much faster than commits. The limit keeps them from running far past the budget.
algorithm = gm.Auto(sync_every=40, overlap_steps=30)
with gm.Session(
    model, mailbox=options.mailbox, algorithm=algorithm, learner_id=options.id
) as session:
    report(session)
    while session.progress.steps < options.budget:
        optimizer.param_groups[0]["lr"] = learning_rate(session)
        loss = loss_of(torch.randn(BATCH, 4, generator=data))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        session.step(samples=BATCH, loss=loss)
        position += 1
        if position % SAVE_EVERY == 0:
            save()
            report(session)
save()

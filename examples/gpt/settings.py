"""What the two learners have in common: the model's size, the algorithm and the command line."""

import argparse
from pathlib import Path

import gradientmail as gm

WIDTH = 64
HEADS = 4
DEPTH = 2
LEARNING_RATE = 3e-3
ALGORITHM = gm.Auto(sync_every=40, quorum_size=2)


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("mailbox", help="a folder, or a URL such as s3://bucket/run")
    parser.add_argument("--id", help="this learner's name in the run")
    parser.add_argument("--text", type=Path, help="default: the standard library's source")
    parser.add_argument("--seconds", type=float, default=60, help="how long to train at most")
    parser.add_argument("--learners", type=int, default=1, help="wait for this many to join")
    return parser.parse_args()


def print_progress(step: int, loss: float) -> None:
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.3f}", flush=True)

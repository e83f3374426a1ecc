"""What the two learners have in common: scikit-learn's handwritten digits, and the run."""

import argparse
import math
import time

import numpy as np
from sklearn.datasets import load_digits

import gradientmail as gm

_digits = load_digits()
_images = (_digits.images / 16).astype(np.float32)
_labels = _digits.target.astype(np.int64)
_held_out = np.arange(len(_labels)) % 5 == 0
HELD_OUT = _images[_held_out], _labels[_held_out]


def batches(session, seconds: float, size: int = 32):
    """Random images of shape (size, 8, 8) and their labels, for ``seconds`` after a commit."""
    generator, deadline = np.random.default_rng(), math.inf
    while time.monotonic() < deadline:
        # A framework's first step can take many seconds. The first commit has waited for it.
        if deadline == math.inf and session.progress.rounds:
            deadline = time.monotonic() + seconds
        chosen = generator.choice(np.flatnonzero(~_held_out), size)
        yield _images[chosen], _labels[chosen]


def main(model, train, accuracy) -> None:
    """Train ``model`` in the run that the command line names, or score that run's model."""
    parser = argparse.ArgumentParser(description="Train a CNN with BatchNorm on digits.")
    parser.add_argument("mailbox", help="a folder, or a URL such as s3://bucket/run")
    parser.add_argument("--id", help="this learner's name in the run")
    parser.add_argument("--seconds", type=float, default=10, help="how long to train")
    parser.add_argument("--learners", type=int, default=1, help="wait for this many to join")
    parser.add_argument("--score", action="store_true", help="only load the run and score it")
    options = parser.parse_args()
    if options.score:
        gm.load(model, options.mailbox)
    else:
        algorithm = gm.Auto(sync_every=40, quorum_size=2)
        with gm.Session(
            model, algorithm=algorithm, mailbox=options.mailbox, learner_id=options.id
        ) as session:
            session.wait_for(learners=options.learners, timeout=120)
            train(model, session, batches(session, options.seconds))
    print(f"held-out accuracy: {accuracy(model, *HELD_OUT):.3f}")

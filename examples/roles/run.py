"""Three roles in one run, on threads: a founder, a learner on a weak uplink, and a server.

On real machines the server is the command ``gradientmail serve URL``.
"""

import argparse
import asyncio
import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradientmail as gm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mailbox", help="an empty folder, or a URL such as s3://bucket/run")
mailbox = parser.parse_args().mailbox


def join(name: str, **arguments):
    model = {"weights": np.zeros(8, np.float32)}
    return gm.Session(model, mailbox=mailbox, learner_id=name, **arguments), model["weights"]


def train(session: gm.Session, weights: np.ndarray, rounds: int) -> None:
    session.wait_for(learners=2, timeout=60)
    while session.progress.rounds < rounds:
        weights += 0.01 * (1 - weights)
        time.sleep(0.01)  # A real step takes time.
        session.step()


def laptop() -> None:
    # A mistyped location raises, and starts no second run. The settings are the run's.
    session, weights = join("laptop", options=gm.Options(join_only=True, closes_rounds=False))
    with session:
        train(session, weights, rounds=15)


session, weights = join("workstation", algorithm=gm.Auto(sync_every=20))
stop = threading.Event()
with session, ThreadPoolExecutor() as threads:
    server = threads.submit(gm.serve, mailbox, name="server", stop=stop)
    learner = threads.submit(laptop)
    try:
        train(session, weights, rounds=15)
        learner.result()
    finally:
        stop.set()
    server.result()
    # With the server gone, the workstation closes the rounds.
    while session.progress.rounds < 20:
        weights += 0.01 * (1 - weights)
        time.sleep(0.01)
        session.step()

records = asyncio.run(gm.Exchange(mailbox).rounds_after(-1))
for closer, rounds in collections.Counter(record.closer for record in records).items():
    print(f"{closer} closed {rounds} rounds")

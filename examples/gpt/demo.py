"""A torch process and an MLX process train one byte-level GPT through a mailbox."""

import argparse
import hashlib
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from corpus import Corpus

import gradientmail as gm
from gradientmail.adapters import adapt
from gradientmail.events import RoundCommitted

FRAMEWORKS = ("torch", "mlx")
# Seconds to start and to leave in, on top of the training time.
PATIENCE = 180


@dataclass
class Status:
    """What a learner has to tell so far."""

    steps: int = 0
    loss: float = float("nan")
    rounds: int = 0
    shared_rounds: int = 0
    before: float = float("nan")
    after: float = float("nan")
    digest: str = ""


def learn(framework: str, options: argparse.Namespace, everyone_left, pipe: Connection) -> None:
    """One process: train, wait for the other to leave too, and measure the result."""
    script = importlib.import_module(f"train_{framework}")
    model, status = script.GPT(), Status()

    def on_event(event):
        if isinstance(event, RoundCommitted):
            status.rounds += 1
            status.shared_rounds += set(event.participants) >= set(FRAMEWORKS)

    def on_step(step, loss):
        status.steps, status.loss = step, loss
        pipe.send(status)

    options.id, options.learners = framework, len(FRAMEWORKS)
    try:
        status.before = script.train(model, options, on_step, on_event)
        # Whoever leaves first has not seen the other's parting commit.
        everyone_left.wait(PATIENCE)
        gm.load(model, options.mailbox)
    except gm.GradientMailError as error:
        sys.exit(f"{framework}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    status.after = script.loss_of(model, Corpus(options.text).held_out()).item()
    status.digest = digest(model)
    pipe.send(status)


def digest(model) -> str:
    adapter = adapt(model)
    tensors = adapter.snapshot(list(adapter.schema().by_name()))
    return hashlib.sha256(b"".join(tensors[name].data for name in sorted(tensors))).hexdigest()


def run(options: argparse.Namespace) -> dict[str, Status]:
    """Start both learners, and show their progress until they end."""
    # Each learner gets one core, so that neither starves the other on a small machine.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    everyone_left = context.Barrier(len(FRAMEWORKS))
    processes = {}
    try:
        for name in FRAMEWORKS:
            reader, writer = context.Pipe(duplex=False)
            arguments = (name, options, everyone_left, writer)
            process = context.Process(target=learn, args=arguments, name=name)
            process.start()
            processes[reader] = process
            writer.close()
        return follow(dict(processes), options.seconds + PATIENCE)
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def follow(running: dict, timeout: float) -> dict[str, Status]:
    statuses = {name: Status() for name in FRAMEWORKS}
    start = shown = time.monotonic()
    interval, lead = (0.2, "\r") if sys.stdout.isatty() else (5.0, "\n")
    while running:
        for pipe in wait(running, timeout=1):
            try:
                statuses[running[pipe].name] = pipe.recv()
            except EOFError:
                process = running.pop(pipe)
                process.join(PATIENCE)
                if process.exitcode != 0:
                    sys.exit(f"\nThe {process.name} learner failed (exit code {process.exitcode}).")
        now = time.monotonic()
        if now > start + timeout:
            sys.exit(f"\nThe learners did not finish within {timeout:.0f} s.")
        if now > shown + interval and all(status.steps for status in statuses.values()):
            shown = now
            rounds = max(status.rounds for status in statuses.values())
            parts = [f"{name} step {s.steps:4} loss {s.loss:.2f}" for name, s in statuses.items()]
            line = " | ".join([f"{now - start:3.0f} s", *parts, f"{rounds} rounds"])
            print(lead + line, end="", flush=True)
    return statuses


def conclude(statuses: dict[str, Status]) -> None:
    """Print the outcome, and exit with an error unless the learners trained one model."""
    print("\n")
    for name, status in statuses.items():
        print(
            f"{name:5} held-out loss {status.before:.3f} before, {status.after:.3f} after"
            f" ({status.steps} steps, weights {status.digest[:16]})"
        )
    shared = max(status.shared_rounds for status in statuses.values())
    if not shared:
        sys.exit("No round merged the work of both learners. Train for more --seconds.")
    if len({status.digest for status in statuses.values()}) > 1:
        sys.exit("The learners hold different weights.")
    if not all(status.after < status.before for status in statuses.values()):
        sys.exit("The held-out loss did not fall.")
    print(f"{shared} rounds merged the work of both learners. Both hold the same bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the standard library's source")
    parser.add_argument("--mailbox", help="a folder or a URL; default: a temporary folder")
    parser.add_argument("--seconds", type=float, default=60, help="how long to train at most")
    options = parser.parse_args()
    size = len(Corpus(options.text).data)
    source = options.text or "the standard library's source"
    print(f"Training on {size:,} bytes of {source}, for up to {options.seconds:g} s.", flush=True)
    with tempfile.TemporaryDirectory(prefix="gradientmail-") as folder:
        options.mailbox = options.mailbox or folder
        conclude(run(options))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

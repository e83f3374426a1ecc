"""A learner with default settings, which ``support.processes`` runs.

It adds a little to a coordinate of its own at each step, and takes commands on its standard input.
"""

import argparse
import json
import queue
import signal
import sys
import threading
import time

import numpy as np

import gradientmail as gm
from gradientmail.mailbox import BlockingMailbox
from support.runs import harmed

STEP_SECONDS = 0.04


def fresh_model():
    return {f"layer{index}": np.ones(256, np.float32) for index in range(8)}


class Saboteur(BlockingMailbox):
    """Harms the next object that this process writes under ``prefix``, once that is set."""

    def __init__(self, inner):
        self.inner, self.prefix, self.how = inner, None, None
        self.get_sync, self.delete_sync = inner.get_sync, inner.delete_sync
        self.list_sync = inner.list_sync

    url = property(lambda self: self.inner.url)
    get_sync = delete_sync = list_sync = None

    def put_sync(self, key, data):
        if not self._harm(key, data):
            self.inner.put_sync(key, data)

    def create_sync(self, key, data):
        return self._harm(key, data) or self.inner.create_sync(key, data)

    def _harm(self, key, data):
        if not self.prefix or not key.startswith(self.prefix):
            return False
        self.prefix = None
        if self.how == "killed":
            signal.raise_signal(signal.SIGKILL)
        if self.how != "deleted":
            self.inner.put_sync(key, harmed(data, self.how))
        report(harmed=key)
        return True


def report(**news):
    sys.stdout.write(json.dumps(news) + "\n")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("url")
    parser.add_argument("name")
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--options", type=json.loads, default={})
    parser.add_argument("--own-handler", action="store_true")
    arguments = parser.parse_args()
    if arguments.own_handler:
        signal.signal(signal.SIGTERM, lambda *_: report(handled=True))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    commands = queue.SimpleQueue()
    threading.Thread(
        target=lambda: [commands.put(line.split()) for line in sys.stdin], daemon=True
    ).start()

    model, steps, mailbox = fresh_model(), 0, Saboteur(gm.open_mailbox(arguments.url))
    coordinate, size = sum(arguments.name.encode()) % 256, 1e-3
    session = gm.Session(
        model,
        mailbox=mailbox,
        algorithm=gm.DiLoCo(**arguments.settings),
        learner_id=arguments.name,
        options=gm.Options(**arguments.options),
    )
    try:
        with session:
            report(joined=session.progress.rounds)
            while True:
                time.sleep(STEP_SECONDS)
                match [] if commands.empty() else commands.get():
                    case ["leave"]:
                        break
                    case ["raise"]:
                        model["layer0"] += 1000
                        raise ZeroDivisionError("half-way through a step")
                    case ["nan"]:
                        model["layer3"][7] = np.nan
                    case ["explode"]:
                        size *= 1e6
                    case ["harm", prefix, how]:
                        mailbox.how, mailbox.prefix = how, prefix
                    case ["count"]:
                        report(counted=steps)
                for array in model.values():
                    array[coordinate] += size
                steps += 1
                session.step()
    finally:
        report(steps=steps, model=b"".join(array.tobytes() for array in model.values()).hex())


if __name__ == "__main__":
    main()

"""Small NumPy runs for tests, and ways to look at them."""

import asyncio
import threading
import time

import numpy as np

import gradientmail as gm

POLL = 0.005


def model(value=0.0, size=4, names="ab", dtype=np.float32):
    return {name: np.full(size, value, dtype) for name in names}


def join(arrays, mailbox, learner_id="solo", options=None, on_event=None, **settings):
    """A session with plain averaging, unless ``settings`` say otherwise."""
    settings = {"sync_every": 4, "fragments": 1, "outer_momentum": 0.0, **settings}
    return gm.Session(
        arrays,
        mailbox=mailbox,
        algorithm=gm.DiLoCo(**settings),
        learner_id=learner_id,
        poll_interval=POLL,
        options=options,
        on_event=on_event,
    )


def train(session, arrays, steps=1, by=1.0, samples=1):
    for _ in range(steps):
        for array in arrays.values():
            array += by
        session.step(samples=samples)


def wait_until(condition, timeout=60.0, meanwhile=lambda: None, pause=POLL):
    """The first true value of ``condition``."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come to hold"
        meanwhile()
        time.sleep(pause)
    return value


def in_parallel(*functions):
    """Call each on a thread of its own, and raise the first error."""
    errors = []

    def call(function):
        try:
            function()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=call, args=(f,), daemon=True) for f in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def records(mailbox, after=-1):
    return asyncio.run(gm.Exchange(mailbox).rounds_after(after))


def leases(mailbox):
    return asyncio.run(gm.Exchange(mailbox).leases())


def contents(mailbox, prefix=""):
    """Every object's bytes, by key."""

    async def read():
        box = gm.open_mailbox(mailbox)
        found = {entry.key: await box.get(entry.key) for entry in await box.list(prefix)}
        return {key: bytes(data) for key, data in sorted(found.items()) if data is not None}

    return asyncio.run(read())


def committed_steps(log, learner, fragment=0):
    entries = (p for record in log if record.fragment == fragment for p in record.participants)
    return sum(entry.steps for entry in entries if entry.learner == learner)


def loaded(mailbox, like):
    arrays = {name: np.zeros_like(array) for name, array in like.items()}
    gm.load(arrays, mailbox)
    return arrays


def as_bytes(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


def harmed(data, how):
    """``data`` after it was truncated or had a bit flipped."""
    data = bytearray(data)
    data[-5] ^= 4
    return bytes(data[: len(data) // 2] if how == "truncated" else data)

"""Writes the stored runs of a new format. Those of a released format are never written again."""

import dataclasses
import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import gradientmail as gm
from gradientmail.adapters import NumpyAdapter

CODECS = ["fp32", "bf16", "int8", "int4", "topk"]


def fresh_model():
    return {
        "weight": np.zeros((3, 100), np.float32),
        "bias": np.zeros(3, np.float32),
        "count": np.array(0),
    }


def fingerprint(model):
    return hashlib.sha256(b"".join(model[name].tobytes() for name in sorted(model))).hexdigest()


def train(session, model, steps, seed):
    random = np.random.default_rng(seed)
    for _ in range(steps):
        for name in ("weight", "bias"):
            model[name] += random.standard_normal(model[name].shape, np.float32)
        model["count"] += 1
        session.step(samples=seed, loss=1.0)


def write(folder, codec):
    """Two learners, four rounds with a keyframe after the third, and a parting round."""
    algorithm = gm.DiLoCo(sync_every=2, fragments=1, overlap_steps=0, codec=codec)
    options = gm.Options(retention=gm.Retention(keyframe_every=3))
    models = [fresh_model(), fresh_model()]
    first, second = (
        gm.Session(model, mailbox=folder, algorithm=algorithm, learner_id=name, options=options)
        for model, name in zip(models, ("A", "b"), strict=True)
    )
    with second, first, ThreadPoolExecutor() as pool:
        list(pool.map(train, (first, second), models, (8, 8), (1, 2)))
        train(first, models[0], 1, seed=3)
    return fingerprint(models[1])


def model_with_buffers():
    """In parts of 4,096 values, ``table`` and ``mask`` take three. ``bank`` changes its shape."""
    arrays = fresh_model() | {"phase": np.ones(2, np.complex64), "left": np.array(9)}
    buffers = {"table": np.zeros(4100), "mask": np.full(4096, -np.inf), "bank": np.zeros((0, 3))}
    arrays |= {name: values.astype(np.float32) for name, values in buffers.items()}
    return arrays, NumpyAdapter(arrays, buffers=list(buffers))


def train_with_buffers(session, model, steps):
    for _ in range(steps):
        model["table"][::1000] += 1
        model["bank"] = np.concatenate([model["bank"], [model["bias"]]])
        model["phase"] *= 1j
        model["left"] -= 1
        train(session, model, 1, seed=len(model["bank"]))


def write_with_buffers(folder):
    """One learner, two rounds with a keyframe after the second, and a parting round."""
    model, adapter = model_with_buffers()
    algorithm = gm.DiLoCo(sync_every=2, fragments=1, overlap_steps=0)
    options = gm.Options(retention=gm.Retention(keyframe_every=2))
    learner = gm.Learner(
        adapter, mailbox=folder, algorithm=algorithm, learner_id="A", options=options
    )
    # No argument sets the size of a part. A Learner joins late, so that it can be set here.
    learner._setup = dataclasses.replace(learner._setup, part_size=4096, options=options)
    with learner:
        train_with_buffers(learner, model, 5)
    return fingerprint(model)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    if target.name.endswith("buffers"):
        models = {"run": write_with_buffers(target / "run")}
    else:
        models = {codec: write(target / codec, codec) for codec in CODECS}
    (target / "models.json").write_text(json.dumps(models, indent=1) + "\n")

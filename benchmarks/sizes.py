"""How much smaller than fp32 each codec's deltas are."""

import logging

import numpy as np

import gradientmail as gm
from benchmarks.models import decoder_shapes
from gradientmail.mailbox.memory import MemoryMailbox
from support.runs import records

CODECS = ("int8", "int4", "int2", "int1", "topk")


def measure() -> dict[str, object]:
    """For a small decoder, and for GPT-2's shapes."""
    logging.disable(logging.WARNING)
    return {"1M": delta_ratios(128, 4, 2048), "GPT-2": delta_ratios(768, 12, 50257)}


def delta_ratios(width: int, blocks: int, vocabulary: int) -> dict[str, float]:
    """The stored bytes of a decoder's fp32 deltas over those of each codec, headers included."""
    shapes, sizes = decoder_shapes(width, blocks, vocabulary), {}
    for codec in ("fp32", *CODECS):
        model = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        algorithm = gm.DiLoCo(sync_every=1, fragments=8, overlap_steps=0, codec=codec)
        with gm.Session(
            model, mailbox=(mailbox := MemoryMailbox()), algorithm=algorithm
        ) as session:
            for array in model.values():
                array += np.random.default_rng(0).standard_normal(array.shape, np.float32)
            session.step()
        sizes[codec] = sum(record.participants[0].size for record in records(mailbox)[:8])
    return {codec: sizes["fp32"] / sizes[codec] for codec in CODECS}

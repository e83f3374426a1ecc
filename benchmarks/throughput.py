"""The share of a GPT's throughput that a session costs, on the device of ``make check-gpu``.

Spells without a session and with one take turns, so that a device that warms up or throttles does
not favour either. The lone node closes every round, which is the most that a node can have to do.
"""

import argparse
import json
import logging
import statistics
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import gradientmail as gm
from support.devices import chosen_device, synchronize


def measure(tiny: bool = False) -> dict[str, object]:
    """GPT-2 of 124M parameters in mixed precision. ``tiny`` only shows that this code runs."""
    logging.disable(logging.WARNING)
    device = chosen_device()
    config = GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=16) if tiny else GPT2Config()
    batch, sync_every, spells = (1, 8, 1) if tiny else (8, 100, 3)
    model = GPT2LMHeadModel(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(config.vocab_size, (batch, config.n_positions), device=device)

    def seconds_for(cycles: int, session: gm.Session | None = None) -> float:
        synchronize(device)
        began = time.perf_counter()
        for _ in range(cycles * sync_every):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
                loss = model(tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if session:
                session.step(samples=batch, loss=loss)
        synchronize(device)
        return time.perf_counter() - began

    seconds_for(1)
    alone, joined, cycles = [], [], []
    algorithm = gm.DiLoCo(sync_every=sync_every, codec="int8")
    for _ in range(spells):
        alone.append(seconds_for(2))
        with (
            tempfile.TemporaryDirectory() as folder,
            gm.Session(model, mailbox=folder, algorithm=algorithm) as session,
        ):
            seconds_for(1, session)
            before = session.progress.rounds
            joined.append(seconds_for(2, session))
            cycles.append((session.progress.rounds - before) / algorithm.fragments)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "tokens_per_second": 2 * sync_every * tokens.numel() / statistics.median(alone),
        "share_lost": 1 - statistics.median(alone) / statistics.median(joined),
        # A session that fell behind would look cheap.
        "cycles_committed_of_2": statistics.median(cycles),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a model that trains in a second")
    print(json.dumps(measure(parser.parse_args().tiny), indent=1))

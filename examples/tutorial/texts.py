"""The tutorial's data: questions about the standard library, answered by its docstrings."""

import importlib
import inspect
import random

import torch

MODULES = (
    *("asyncio", "base64", "calendar", "cmath", "codecs", "difflib", "heapq", "inspect", "locale"),
    *("logging", "math", "operator", "os", "platform", "random", "shutil", "socket", "statistics"),
)
VALIDATION = 24
HELD_OUT = 64


def load_texts(tokenizer):
    """Tokenized texts: those to train on, those to pick the best round by, and those held out."""
    texts = [
        f"Q: What does {module}.{name} do?\nA: {function.__doc__.strip().splitlines()[0]}"
        for module in MODULES
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if function.__doc__ and not name.startswith("_")
    ]
    random.Random(0).shuffle(texts)
    encoded = [tokenizer(text, truncation=True, max_length=32) for text in texts]
    set_aside = VALIDATION + HELD_OUT
    return encoded[set_aside:], encoded[:VALIDATION], encoded[VALIDATION:set_aside]


@torch.no_grad()
def held_out_loss(model, tokenizer) -> str:
    """The loss on texts that neither trained the model nor chose it, as a line to print."""
    batch = tokenizer.pad(load_texts(tokenizer)[2], return_tensors="pt").to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return f"held-out loss {model.eval()(**batch, labels=labels).loss.item():.4f}"

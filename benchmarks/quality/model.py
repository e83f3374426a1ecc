"""A small GPT, of which several independent copies train in one pass."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.quality.text import CONTEXT, VOCABULARY

HEADS, DEPTH = 2, 2


class Copies:
    """Each tensor has one slice a copy. At this size, one pass for all is twice as fast."""

    def __init__(self, count: int, seed: int, width: int = 32) -> None:
        shapes = {"tokens": (VOCABULARY, width), "positions": (CONTEXT, width)}
        for block in range(DEPTH):
            shapes |= {
                f"qkv{block}": (width, 3 * width),
                f"out{block}": (width, width),
                f"up{block}": (width, 4 * width),
                f"down{block}": (4 * width, width),
            }
        shapes["head"] = (width, VOCABULARY)
        generator = torch.Generator().manual_seed(seed)
        self.count, self.width = count, width
        self.weights = {
            name: (0.05 * torch.randn(shape, generator=generator))
            .repeat(count, 1, 1)
            .requires_grad_()
            for name, shape in shapes.items()
        }

    def module(self, index: int) -> nn.Module:
        """One copy, as a module that shares its memory."""
        module = nn.Module()
        for name, stacked in self.weights.items():
            layer = nn.Embedding(1, 1) if name in ("tokens", "positions") else nn.Module()
            layer.weight = nn.Parameter(stacked.detach()[index])
            module.add_module(name, layer)
        return module

    def losses(self, windows: torch.Tensor) -> torch.Tensor:
        """Nats a byte for each window, from bytes of the shape (copies, windows, CONTEXT + 1)."""
        w, offsets = self.weights, VOCABULARY * torch.arange(self.count)[:, None, None]
        x = functional.embedding(windows[..., :-1] + offsets, w["tokens"].flatten(0, 1))
        x = (x + w["positions"][:, None]).flatten(1, 2)
        for block in range(DEPTH):
            qkv = (_norm(x) @ w[f"qkv{block}"]).view(-1, CONTEXT, 3, HEADS, self.width // HEADS)
            heads = functional.scaled_dot_product_attention(
                *qkv.permute(2, 0, 3, 1, 4), is_causal=True
            )
            x = x + heads.transpose(1, 2).reshape(x.shape) @ w[f"out{block}"]
            x = x + (_norm(x) @ w[f"up{block}"]).relu() @ w[f"down{block}"]
        logits = (_norm(x) @ w["head"]).flatten(0, 1)
        nats = functional.cross_entropy(logits, windows[..., 1:].flatten(), reduction="none")
        return nats.view(self.count, -1, CONTEXT).mean(-1)


def _norm(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:])

"""The shapes that the benchmarks sync."""

import numpy as np


def even_model(parameters: int, tensors: int = 32) -> dict[str, np.ndarray]:
    """Equal fp32 tensors, with every page written."""
    size = parameters // tensors
    return {f"layer{index:02d}": np.full(size, 0.5, np.float32) for index in range(tensors)}


def decoder_shapes(width: int, blocks: int, vocabulary: int) -> dict[str, tuple[int, ...]]:
    """The tensors of a GPT-2, of which ``(768, 12, 50257)`` is the smallest published size."""
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (width * 4 // 3, width)}
    norms, linears = ["ln_f"], {}
    for block in range(blocks):
        norms += [f"h.{block}.ln_1", f"h.{block}.ln_2"]
        linears[f"h.{block}.attn.c_attn"] = (width, 3 * width)
        linears[f"h.{block}.attn.c_proj"] = (width, width)
        linears[f"h.{block}.mlp.c_fc"] = (width, 4 * width)
        linears[f"h.{block}.mlp.c_proj"] = (4 * width, width)
    for name, shape in (dict.fromkeys(norms, (width,)) | linears).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes

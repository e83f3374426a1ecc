"""Settings that would fit a slow link."""

import math

from gradientmail.codecs import codec_named


def advise(codec: str, sync_every: int, overload: float) -> str:
    """What to change when transfers take ``overload`` times as long as the run allows them."""
    advice = f"A run with sync_every={math.ceil(sync_every * max(overload, 1) * 1.25)}"
    for name in ("bf16", "int8", "int4", "topk"):
        if codec_named(name).bits * overload * 1.25 <= codec_named(codec).bits:
            return f"{advice}, or with codec={name!r}, would fit."
    return f"{advice} would fit."

"""Encodings for deltas and updates."""

import functools

from gradientmail import plugins
from gradientmail.codecs.base import BLOCK, Codec, Fields

__all__ = ["BLOCK", "Codec", "Fields", "codec_named"]


@functools.cache
def codec_named(name: str) -> Codec:
    """The codec that a plugin registered under ``name``."""
    codec: Codec = plugins.factory("codecs", name, f"the codec {name!r}")()
    return codec

"""When to write a keyframe, and what a sweep must leave."""

import bisect
from collections.abc import Iterable, Sequence

from gradientmail.algorithms import DiLoCo
from gradientmail.codecs import codec_named

_LONGEST_PERIOD = 24
# What a keyframe's requests are worth in bytes. Tiny models need no more than the fewest keyframes.
_OVERHEAD = 1 << 16


def keyframe_bytes(algorithm: DiLoCo, values: int) -> int:
    """The size of a keyframe of so many trainable values, with the outer optimizer's state."""
    return 4 * values * (1 + algorithm.optimizer().slots)


def update_bytes(algorithm: DiLoCo, values: int) -> float:
    """The rough size of an update of so many values."""
    codec = codec_named(algorithm.codec)
    return values * codec_named(codec.update_codec or codec.name).bits / 8


def keyframe_period(keyframe_bytes: float, update_bytes: float) -> int:
    """The versions between keyframes: the updates between two weigh about twice as much as one."""
    return max(
        2, min(round(2 * (keyframe_bytes + _OVERHEAD) / max(update_bytes, 1)), _LONGEST_PERIOD)
    )


def keyframe_due(fragment: int, fragments: int, version: int, period: int) -> bool:
    """Whether a version gets a keyframe. Fragments take turns, to even out traffic and joins."""
    return (version + fragment * period // fragments) % period == 0


class Kept:
    """The versions of a fragment that must stay within reach.

    Args:
        keyframes: The versions that have a keyframe to build on, in order.
        floor: One of them. It stays, with everything after it.
        pinned: The versions that belong to checkpoints.
    """

    def __init__(self, keyframes: Sequence[int], floor: int, pinned: Iterable[int]) -> None:
        self._floor = floor
        self._keyframes: set[int] = set()
        self._updates: set[int] = set()
        for version in pinned:
            if version < floor and (position := bisect.bisect_right(keyframes, version)):
                base = keyframes[position - 1]
                self._keyframes.add(base)
                self._updates.update(range(base + 1, version + 1))

    def base_above(self, version: int) -> int | None:
        """The checkpoint's keyframe that makes this version needless, if it is not the floor's."""
        return min((base for base in self._keyframes if base >= version), default=None)

    def keyframe(self, version: int) -> bool:
        """Whether this version's keyframe is needed.

        One that is still being uploaded would become a checkpoint's base, so its parts stay too.
        """
        return version >= self._floor or version in self._keyframes or version in self._updates

    def update(self, version: int) -> bool:
        """Whether the update that leads to this version is needed."""
        return version > self._floor or version in self._updates

"""Ways to divide a model into fragments."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from gradientmail.serialization import ParameterSpec, Region

# Each trainable region, with its number of elements.
Sizes: TypeAlias = Mapping[Region, int]

_SMALLEST_SPLIT = 1 << 20
_LARGEST_COMPANION = 1 << 16


def balanced(sizes: Sizes, count: int) -> list[list[Region]]:
    """The largest tensor first, each into the lightest fragment."""
    return _fill([[] for _ in range(count)], sizes, sizes)


def strided(sizes: Sizes, count: int) -> list[list[Region]]:
    """Block ``i`` into fragment ``i mod count``, and tensors outside blocks into the lightest.

    A tensor's block is its name up to the first number, as ``layers.3`` in ``layers.3.mlp.bias``.
    """
    blocks: dict[tuple[str, int], list[Region]] = {}
    loose = []
    for region in sizes:
        match = re.match(r"((?:[^.]*\.)*?)([0-9]+)\.", region.name)
        if match and region.rows is None:
            blocks.setdefault((match[1], int(match[2])), []).append(region)
        else:
            loose.append(region)
    fragments: list[list[Region]] = [[] for _ in range(count)]
    for position, block in enumerate(sorted(blocks)):
        fragments[position % count] += blocks[block]
    return _fill(fragments, loose, sizes)


PARTITIONS: Mapping[str, Callable[[Sizes, int], list[list[Region]]]] = {
    "balanced": balanced,
    "strided": strided,
}


def divide(specs: Sequence[ParameterSpec], count: int, how: str) -> tuple[tuple[Region, ...], ...]:
    """At most ``count`` fragments, none empty."""
    trainable = [spec for spec in specs if spec.role == "trainable"]
    share = max(sum(spec.size for spec in trainable) / count, 1)
    sizes = {region: size for spec in trainable for region, size in _split(spec, share)}
    fragments = [regions for regions in PARTITIONS[how](sizes, count) if regions]
    _add_buffers(fragments, sizes, [spec for spec in specs if spec.role == "buffer"])
    return tuple(
        tuple(sorted(regions, key=lambda region: (region.name, region.rows or ())))
        for regions in fragments
    )


def _add_buffers(
    fragments: list[list[Region]], sizes: Sizes, buffers: Sequence[ParameterSpec]
) -> None:
    """Put each small buffer with the weight that is nearest by name, and spread the large ones.

    A layer's statistics or singular vectors are then committed together with its weights.
    """
    homes = {region: fragment for fragment in fragments for region in fragment}
    # For each beginning of a name, the largest weight that has it.
    nearest: dict[str, Region] = {}
    for region in sorted(sizes, key=lambda region: -sizes[region]):
        for stem in _stems(region.name):
            nearest.setdefault(stem, region)
    loose = []
    for spec in buffers:
        related = [nearest[stem] for stem in _stems(spec.name) if stem in nearest]
        if related and spec.size <= _LARGEST_COMPANION:
            homes[related[0]].append(Region(spec.name))
        else:
            loose.append(Region(spec.name))
    # The weights are balanced already, so buffers are balanced among themselves.
    buffer_sizes = {Region(spec.name): max(spec.size, 1) for spec in buffers}
    _fill(fragments, loose, dict.fromkeys(sizes, 0) | buffer_sizes)


def _stems(name: str) -> list[str]:
    """The name up to the end of each of its words, the longest first."""
    return [name[: match.end()] for match in re.finditer(r"[^._]+", name)][::-1]


def _split(spec: ParameterSpec, share: float) -> Iterator[tuple[Region, int]]:
    """Cut a tensor that outweighs a fragment's share, or it would set the pace of every cycle."""
    count = min(math.ceil(spec.size / share), spec.size // _SMALLEST_SPLIT, *spec.shape[:1])
    if count <= 1:
        yield Region(spec.name), spec.size
        return
    rows = spec.shape[0]
    for index in range(count):
        start, stop = rows * index // count, rows * (index + 1) // count
        yield Region(spec.name, (start, stop)), spec.size // rows * (stop - start)


def _fill(
    fragments: list[list[Region]], regions: Iterable[Region], sizes: Sizes
) -> list[list[Region]]:
    loads = [sum(sizes[region] for region in fragment) for fragment in fragments]
    for region in sorted(regions, key=lambda region: -sizes[region]):
        lightest = loads.index(min(loads))
        fragments[lightest].append(region)
        loads[lightest] += sizes[region]
    return fragments

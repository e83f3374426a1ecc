"""The tables to fill. Each row is compared with the table's first."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.quality.trial import Trial

SHORT, LONG = 1200, 4800
SEEDS = (0, 1, 2)
_UNEVEN = (8, 8, 2, 1)


@dataclass(frozen=True)
class Table:
    title: str
    rows: Mapping[str, Trial]
    seeds: tuple[int, ...] = SEEDS


def _with(steps: int, **settings: object) -> Trial:
    return Trial(steps, settings=settings)


def _methods(steps: int) -> dict[str, Trial]:
    return {
        "data parallel": Trial(steps, "data parallel"),
        "defaults, sync_every 24": Trial(steps),
        "defaults, sync_every 50": _with(steps, sync_every=50, fragments=8),
        "one learner alone": Trial(steps, "alone"),
    }


def _codecs(steps: int, *codecs: str) -> dict[str, Trial]:
    return {codec: _with(steps, codec=codec) for codec in ("fp32", *codecs)}


def _outer(*pairs: tuple[float, float], lr: float = Trial.lr) -> dict[str, Trial]:
    return {
        f"outer lr {rate}, momentum {momentum}": Trial(
            LONG, settings={"outer_lr": rate, "outer_momentum": momentum}, lr=lr
        )
        for rate, momentum in pairs
    }


TABLES = (
    Table("Long run", _methods(LONG)),
    Table("Short run", _methods(SHORT)),
    Table("Codecs, long run", _codecs(LONG, "int8", "int4", "topk")),
    Table(
        "topk against one learner, long run",
        {
            "one learner alone": Trial(LONG, "alone"),
            "topk": _with(LONG, codec="topk"),
            "topk, outer lr 1.5": _with(LONG, codec="topk", outer_lr=1.5),
            "topk, outer lr 1.5, sync_every 8": _with(
                LONG, codec="topk", outer_lr=1.5, sync_every=8
            ),
        },
    ),
    Table("Codecs, short run", _codecs(SHORT, "bf16", "int8", "int4", "topk")),
    Table(
        "Commit delay, short run",
        {f"delay {delay}": Trial(SHORT, delay=delay) for delay in (0, 6, 12, 22)},
    ),
    Table(
        "Outer optimizer, long run",
        _outer((1.0, 0.5), (1.0, 0.0), (1.0, 0.3), (1.0, 0.7), (0.7, 0.9)),
        seeds=SEEDS[:1],
    ),
    Table(
        "Inner lr 0.01, long run",
        {
            "data parallel": Trial(LONG, "data parallel", lr=0.01),
            "one learner alone": Trial(LONG, "alone", lr=0.01),
            **_outer((1.0, 0.5), (1.0, 0.0), lr=0.01),
        },
        seeds=SEEDS[:1],
    ),
    Table("Merge, short run", {name: _with(SHORT, merge=name) for name in ("mean", "rda")}),
    Table(
        "Alignment at delay 22, short run",
        {
            name: Trial(SHORT, settings={"alignment": name}, delay=22)
            for name in ("carry", "blend", "overwrite")
        },
    ),
    Table(
        "Weighting with batches of 8, 8, 2 and 1, short run",
        {
            name: Trial(SHORT, settings={"weighting": name}, batches=_UNEVEN)
            for name in ("samples", "throughput", "equal")
        },
    ),
)

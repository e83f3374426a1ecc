"""The tables to fill. Each row is compared with the table's first."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.quality.links import Story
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


def _late(*uploads: float, fragments: int = 2) -> Trial:
    stories = tuple(Story(upload=cycles) for cycles in uploads)
    return Trial(SHORT, settings={"fragments": fragments}, stories=stories)


_JOINS = (Story(ends=0.6), Story(joins=0.1, ends=0.8), Story(joins=0.3), Story(joins=0.5))
_KILLS = (
    *(Story(ends=moment, killed=True) for moment in (0.2, 0.45, 0.7, 0.95)),
    *(Story(joins=moment) for moment in (0.25, 0.5, 0.75)),
)
_SLEEPERS = (
    Story(naps=((0.1, 0.2),)),
    Story(naps=((0.3, 0.33), (0.6, 0.7))),
    Story(naps=((0.4, 0.8),)),
    Story(naps=((0.5, 1.02),)),
)
_CHURN = (
    Story(ends=0.4, killed=True),
    Story(naps=((0.2, 0.35),), ends=0.8),
    Story(joins=0.1, naps=((0.6, 1.02),)),
    Story(joins=0.3, upload=0.9),
    Story(joins=0.45),
)

TABLES = (
    Table(
        "Late learners",
        {
            "one learner alone": Trial(SHORT, "alone"),
            "four on time": _late(0, 0, 0, 0),
            "one of two a cycle late": _late(0, 0.9),
            "three of four late, by 1, 1 and 2 cycles": _late(0, 0.9, 0.9, 1.9),
            "the same, on links that are overloaded": _late(0, 0.9, 0.9, 1.9, fragments=4),
        },
    ),
    Table(
        "Churn",
        {
            "one learner alone": Trial(SHORT, "alone"),
            "joins and leaves": Trial(SHORT, stories=_JOINS),
            "kills": Trial(SHORT, stories=_KILLS),
            "sleepers": Trial(SHORT, stories=_SLEEPERS),
            "all of these, and a late learner": Trial(SHORT, stories=_CHURN),
        },
    ),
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

"""The tables to fill. Each row is compared with the table's first."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.quality.gpt_task import Gpt
from benchmarks.quality.links import Story
from benchmarks.quality.pretrained_tasks import Encoder, Lora
from benchmarks.quality.small_tasks import Cnn, LeastSquares
from benchmarks.quality.task import Task
from benchmarks.quality.trial import Trial
from gradientmail import Auto, DiLoCo

SHORT, LONG = 1200, 4800
SEEDS = (0, 1, 2)
FLEETS = (1, 2, 4, 16)
# One machine's lengths, between which the speed-up is interpolated.
LENGTHS = (600, SHORT, 2400, LONG, 9600, 19200)
GPT = Gpt()


@dataclass(frozen=True)
class Table:
    title: str
    rows: Mapping[str, Trial]
    seeds: tuple[int, ...] = SEEDS


def alone(steps: int, task: Task = GPT) -> Trial:
    """One machine without a session."""
    return Trial(steps, task=task, learners=1)


def methods(steps: int, task: Task = GPT, learners: int = 4) -> dict[str, Trial]:
    """The same work, done in each of four ways."""
    together = Trial(steps, task=task, learners=learners)
    return {
        "data parallel": together,
        "Auto": dataclasses.replace(together, kind=Auto),
        "DiLoCo()": dataclasses.replace(together, kind=DiLoCo),
        "one machine": alone(steps, task),
    }


def _codecs(steps: int, *codecs: str) -> dict[str, Trial]:
    rows = {codec: Trial(steps, Auto, settings={"codec": codec}) for codec in codecs}
    return {"data parallel": Trial(steps), **rows, "one machine": alone(steps)}


def _late(*uploads: float, fragments: int = 2, kind: type = DiLoCo) -> Trial:
    stories = tuple(Story(upload=cycles) for cycles in uploads)
    return Trial(SHORT, kind, settings={"fragments": fragments}, stories=stories)


def _diloco(setting: str, *values: object, **more: object) -> dict[str, Trial]:
    return {str(value): Trial(SHORT, DiLoCo, settings={setting: value}, **more) for value in values}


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
    Table("Codecs, 1,200 steps", _codecs(SHORT, "int8", "int4", "int2", "int1")),
    Table("GPT, 1,200 steps", methods(SHORT)),
    Table("GPT, 4,800 steps", methods(LONG)),
    Table("LoRA on distilgpt2", methods(144, Lora()), seeds=SEEDS[:1]),
    Table("Full fine-tune of MiniLM", methods(240, Encoder()), seeds=SEEDS[:1]),
    Table("CNN", methods(480, Cnn())),
    Table("GPT of width 96", methods(SHORT, Gpt(width=96))),
    Table("Unequal shards", methods(SHORT, Gpt(shards=True)) | {"one machine": alone(SHORT)}),
    Table("Inner lr 0.01, 1,200 steps", methods(SHORT, Gpt(lr=0.01))),
    Table("Inner lr 0.01, 4,800 steps", methods(LONG, Gpt(lr=0.01)), seeds=SEEDS[:1]),
    Table("Inner SGD", methods(SHORT, Gpt(optimizer="sgd", lr=0.2))),
    Table("Inner Muon", methods(SHORT, Gpt(optimizer="muon"))),
    *(Table(f"GPT, {n} learners", methods(SHORT, GPT, n)) for n in FLEETS if n != 4),
    *(Table(f"Least squares, {n} learners", methods(SHORT, LeastSquares(), n)) for n in FLEETS),
    Table("Codecs, 4,800 steps", _codecs(LONG, "int4", "int2", "int1", "topk"), seeds=SEEDS[:1]),
    Table("One machine, by steps", {str(steps): alone(steps) for steps in LENGTHS}),
    Table(
        "Data parallel, by inner lr",
        {str(lr): Trial(SHORT, task=Gpt(lr=lr)) for lr in (0.003, 0.006, 0.01, 0.02)},
    ),
    Table(
        "Late learners",
        {
            "one machine": alone(SHORT),
            "four on time": _late(0, 0, 0, 0),
            "one of two a cycle late": _late(0, 0.9),
            "three of four late, by 1, 1 and 2 cycles": _late(0, 0.9, 0.9, 1.9),
            "the same, with Auto": _late(0, 0.9, 0.9, 1.9, kind=Auto),
            "the same, on links that are overloaded": _late(0, 0.9, 0.9, 1.9, fragments=4),
        },
    ),
    Table(
        "Churn",
        {
            "one machine": alone(SHORT),
            "joins and leaves": Trial(SHORT, DiLoCo, stories=_JOINS),
            "kills": Trial(SHORT, DiLoCo, stories=_KILLS),
            "sleepers": Trial(SHORT, DiLoCo, stories=_SLEEPERS),
            "all of these, and a late learner": Trial(SHORT, DiLoCo, stories=_CHURN),
            "the same, with Auto": Trial(SHORT, Auto, stories=_CHURN),
        },
    ),
    Table("Commit delay", {str(n): Trial(SHORT, DiLoCo, delay=n) for n in (0, 6, 12, 22)}),
    Table("Merge", _diloco("merge", "mean", "rda")),
    Table("Alignment at delay 22", _diloco("alignment", "carry", "blend", "overwrite", delay=22)),
    Table(
        "Weighting with batches of 8, 8, 2 and 1",
        _diloco("weighting", "samples", "throughput", "equal", task=Gpt(batches=(8, 8, 2, 1))),
    ),
)

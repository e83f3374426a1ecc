"""The interval and the codec that a link can carry."""

import math
from dataclasses import dataclass

from gradientmail.algorithms import DiLoCo
from gradientmail.algorithms.auto import Auto, choose
from gradientmail.inspection._looking.usage import traffic, usage

# Those that cost no loss, and those that do, each from the largest to the smallest.
_FINE = ("fp32", "bf16", "int8", "int4")
_COARSE = ("int2", "int1", "topk")
_CODECS = _FINE + _COARSE
# Transfers get half of a cycle: the later a commit comes, the more it costs in loss.
_HEADROOM = 2
# Past this interval, a coarse codec is the smaller evil.
_LONGEST_INTERVAL = 500
# The requests of a round that wait for each other.
_HOPS = 8


@dataclass(frozen=True, kw_only=True)
class Link:
    """This machine's way to the store: seconds for a small read, and bytes a second."""

    latency: float
    upload: float
    download: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The shortest interval at which a codec fits the link, and one learner's estimated day."""

    codec: str
    sync_every: int
    suggested: bool
    uploaded_per_day: float
    downloaded_per_day: float
    requests_per_day: float


def plans(link: Link, parameters: int, step_seconds: float, learners: int) -> tuple[Plan, ...]:
    """One plan for each built-in codec. The suggested one is the most exact that costs no time."""
    intervals = {}
    for codec in _CODECS:
        up, down = traffic(DiLoCo(codec=codec), parameters, learners)
        seconds = up / link.upload + down / link.download + _HOPS * link.latency
        intervals[codec] = max(DiLoCo.sync_every, math.ceil(_HEADROOM * seconds / step_seconds))
    best = next(codec for codec in _FINE if intervals[codec] <= 1.1 * intervals[_FINE[-1]])
    for codec in _COARSE:
        if intervals[best] > max(_LONGEST_INTERVAL, 1.25 * intervals[codec]):
            best = codec

    def plan(codec: str) -> Plan:
        algorithm = choose(
            Auto(learners=learners, codec=codec, sync_every=intervals[codec]), parameters
        )
        used = usage(algorithm, parameters, step_seconds, learners)
        return Plan(
            codec=codec,
            sync_every=intervals[codec],
            suggested=codec == best,
            uploaded_per_day=used.uploaded,
            downloaded_per_day=used.downloaded,
            requests_per_day=used.writes + used.reads,
        )

    return tuple(map(plan, _CODECS))

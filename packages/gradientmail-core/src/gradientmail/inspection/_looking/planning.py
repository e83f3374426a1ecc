"""The interval and the codec that a link can carry."""

import math
from dataclasses import dataclass

from gradientmail.algorithms import DiLoCo
from gradientmail.codecs import codec_named
from gradientmail.protocol.manifest import PART_SIZE
from gradientmail.rounds import keeping
from gradientmail.rounds.roster import RENEWAL
from gradientmail.settings import Options

# Those that cost no loss, and those that do, each from the largest to the smallest.
_FINE = ("fp32", "bf16", "int8", "int4")
_COARSE = ("int2", "int1", "topk")
_CODECS = _FINE + _COARSE
_DAY = 86_400
# Transfers get half of a cycle: the later a commit comes, the more it costs in loss.
_HEADROOM = 2
# Past this interval, a coarse codec is the smaller evil.
_LONGEST_INTERVAL = 500
# For each round: requests that wait for each other, each node's polls, and the closer's own.
_HOPS, _POLLS, _CLOSING = 8, 4, 8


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
    traffic = {codec: _cycle(codec, parameters, learners) for codec in _CODECS}
    intervals = {}
    for codec, (up, down, _) in traffic.items():
        seconds = up / link.upload + down / link.download + _HOPS * link.latency
        intervals[codec] = max(DiLoCo.sync_every, math.ceil(_HEADROOM * seconds / step_seconds))
    best = next(codec for codec in _FINE if intervals[codec] <= 1.1 * intervals[_FINE[-1]])
    for codec in _COARSE:
        if intervals[best] > max(_LONGEST_INTERVAL, 1.25 * intervals[codec]):
            best = codec
    # A lease is renewed, and the board listed, at this pace whatever the run does.
    presence = 2 * _DAY / (RENEWAL * Options.lease_seconds)

    def plan(codec: str) -> Plan:
        cycles = _DAY / (intervals[codec] * step_seconds)
        up, down, requests = traffic[codec]
        return Plan(
            codec=codec,
            sync_every=intervals[codec],
            suggested=codec == best,
            uploaded_per_day=cycles * up,
            downloaded_per_day=cycles * down,
            requests_per_day=cycles * requests + presence,
        )

    return tuple(map(plan, _CODECS))


def _cycle(name: str, parameters: int, learners: int) -> tuple[float, float, float]:
    """The bytes up, the bytes down and the requests of one learner that takes its turns closing."""
    algorithm = DiLoCo(codec=name)
    fragments = algorithm.fragments
    turns = 1 / learners
    delta = parameters * codec_named(name).bits / 8
    update = keeping.update_bytes(algorithm, parameters)
    keyframe = keeping.keyframe_bytes(algorithm, parameters)
    period = keeping.keyframe_period(keyframe / fragments, update / fragments)
    up = delta + turns * (update + keyframe / period)
    down = (1 - turns) * (update + delta)
    parts = math.ceil(parameters / fragments / PART_SIZE)
    payloads = 1 + turns * (1 + 1 / period) + 2 * (1 - turns)
    return up, down, fragments * (parts * payloads + _POLLS + turns * _CLOSING)

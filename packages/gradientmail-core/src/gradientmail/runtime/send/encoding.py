"""The arithmetic from a draft to a delta."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradientmail.algorithms import feedback
from gradientmail.backends import NumpyBackend
from gradientmail.codecs import codec_named
from gradientmail.errors import DivergedError
from gradientmail.protocol.payload import Payload
from gradientmail.protocol.records import DeltaHeader, Pace
from gradientmail.runtime.handoff import Draft
from gradientmail.runtime.member import Member
from gradientmail.runtime.train.corrections import subtract


@np.errstate(all="ignore")
def encode(
    member: Member,
    draft: Draft,
    residual: feedback.Residual,
    *,
    codec_name: str,
    cohort: int,
    absolute: bool,
    pace: Callable[[], Pace],
) -> tuple[DeltaHeader, Payload, Payload]:
    """The header, what is sent, and the work that leaves the weights once it is committed.

    This runs on a worker, and overwrites the draft's weights.
    """
    backend = member.backend
    layout = draft.anchor.layout
    values = draft.weights
    if draft.complete:
        draft.complete()
    draft.anchor.check()
    codec = codec_named(codec_name)
    if absolute:
        codec = codec_named("fp32")
        norms = Payload.encode(backend, layout, "fp32", values, {}).norms(NumpyBackend())
    else:
        norms = subtract(layout, backend, draft.anchor.weights, values, member.specs or {}, values)
        if draft.parting and codec.parting_codec:
            codec = codec_named(codec.parting_codec)
    if draft.parting and (unsent := feedback.flush(residual)) is not None:
        # A delta is subtracted from the weights.
        values += -unsent if absolute else unsent
    _require_finite(draft, norms)
    sent = values if draft.parting else feedback.to_send(residual, codec.feedback, values)
    payload = work = Payload.encode(backend, layout, codec.name, sent, draft.buffers.values)
    if codec.feedback:
        work = Payload.encode(backend, layout, "fp32", values, {})
    loss = draft.loss() if draft.loss else math.nan
    header = DeltaHeader(
        codec=codec.name,
        steps=draft.steps,
        samples=draft.samples,
        norms=payload.norms(backend),
        loss=loss if math.isfinite(loss) else None,
        parting=draft.parting,
        cohort=cohort,
        basis=draft.basis,
        taken=draft.taken,
        absolute=absolute,
        trends=draft.buffers.trends(),
        pace=pace(),
    )
    return header, payload, work


def residual_after(
    residual: feedback.Residual, work: Payload, sent: Payload, kept: float
) -> feedback.Residual:
    """The residual once a round has merged ``sent``, which was encoded from ``work``."""

    def decoded(payload: Payload) -> feedback.Blocks:
        return ((span, block) for _, span, block in payload.blocks(NumpyBackend()))

    decay = codec_named(sent.codec).feedback
    return feedback.after_commit(
        residual, decay, sent.layout.size, decoded(work), decoded(sent), kept
    )


def _require_finite(draft: Draft, norms: Sequence[float]) -> None:
    layout = draft.anchor.layout
    broken = [
        p.region.name for p, n in zip(layout.pieces, norms, strict=True) if not math.isfinite(n)
    ]
    broken += draft.buffers.diverged()
    if broken:
        others = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
        raise DivergedError(
            f"The tensor {broken[0]!r}{others} on this node holds NaN, infinity or values near it."
            " None of them reached the run. Join again to go on from the last commit."
        )

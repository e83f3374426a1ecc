"""The arithmetic from a draft to a delta."""

import math

import numpy as np

from gradientmail.backends import NumpyBackend
from gradientmail.codecs import codec_named
from gradientmail.codecs.base import blocks, norm
from gradientmail.errors import DivergedError
from gradientmail.protocol.payload import Payload
from gradientmail.protocol.records import DeltaHeader
from gradientmail.runtime.context import Context
from gradientmail.runtime.corrections import difference
from gradientmail.runtime.desk import Draft
from gradientmail.serialization import FLOAT_DTYPES, Floats


class Encoder:
    """Runs on a worker. For a codec with error feedback, it keeps each fragment's residual."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._residuals: dict[int, Floats] = {}

    @np.errstate(all="ignore")
    def encode(
        self, draft: Draft, cohort: int, absolute: bool
    ) -> tuple[DeltaHeader, Payload, Payload]:
        """The header, what is sent, and the work that leaves the weights once it is committed."""
        context, anchor, values = self._context, draft.anchor, draft.weights
        backend, layout = context.setup.backend, anchor.layout
        codec = codec_named(context.algorithm.codec)
        if draft.complete:
            draft.complete()
        if absolute:
            codec = codec_named("fp32")
        else:
            difference(anchor, anchor.weights, values, context.specs or {}, out=values)
            codec = codec_named((draft.parting and codec.parting_codec) or codec.name)
        norms = _checked_norms(draft)
        sent = values
        if codec.feedback and layout.index in self._residuals:
            sent = self._residuals[layout.index] * np.float32(codec.feedback) + values
        payload = work = Payload.encode(backend, layout, codec.name, sent, draft.buffers)
        if codec.feedback:
            work = Payload.encode(backend, layout, "fp32", values, {})
        loss = draft.loss() if draft.loss else math.nan
        header = DeltaHeader(
            codec=codec.name,
            steps=draft.steps,
            samples=draft.samples,
            norms=norms if codec.name == "fp32" else payload.norms(backend),
            loss=loss if math.isfinite(loss) else None,
            parting=draft.parting,
            cohort=cohort,
            absolute=absolute,
            pace=context.pace(),
        )
        return header, payload, work

    def feed_back(self, work: Payload, sent: Payload) -> None:
        """``residual = feedback * residual + work - sent``, on a commit, so that none is undone."""
        if (fragment := sent.layout.index) not in self._residuals:
            self._residuals[fragment] = np.zeros(sent.layout.size, np.float32)
        residual = self._residuals[fragment]
        residual *= np.float32(codec_named(sent.codec).feedback)
        for payload, combine in ((work, np.add), (sent, np.subtract)):
            for _, span, block in payload.blocks(NumpyBackend()):
                combine(residual[span], block, out=residual[span])

    def forget(self, fragment: int) -> None:
        """Drop a fragment's residual."""
        self._residuals.pop(fragment, None)


def _checked_norms(draft: Draft) -> tuple[float, ...]:
    backend, layout = NumpyBackend(), draft.anchor.layout
    norms = [norm(backend, blocks(backend, draft.weights[piece.span])) for piece in layout.pieces]
    broken = [
        p.region.name for p, n in zip(layout.pieces, norms, strict=True) if not math.isfinite(n)
    ]
    broken += [
        name
        for name, values in draft.buffers.items()
        if layout.buffers[name].dtype in FLOAT_DTYPES and not np.isfinite(values).all()
    ]
    if broken:
        others = f" and {len(broken) - 1} more" if len(broken) > 1 else ""
        raise DivergedError(
            f"The tensor {broken[0]!r}{others} on this node holds NaN, infinity or values near it."
            " None of them reached the run. Join again to go on from the last commit."
        )
    return tuple(norms)

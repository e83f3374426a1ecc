"""Evaluating a model at borrowed weights, and leaving it as it was."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gradientmail.adapters import Adapter
from gradientmail.errors import ConfigurationError, MismatchError
from gradientmail.preflight._reference import Arrays, Implementation, Spec
from gradientmail.preflight._settings import PRECISIONS, Batch, Evaluate, Precision, Preflight
from gradientmail.preflight._sketch import sketch
from gradientmail.serialization import DTYPES, FLOAT_DTYPES, ParameterSpec, TensorBytes

_NARROW: Mapping[str, Precision] = {"F16": "fp16", "BF16": "bf16"}
# The standard deviation of what fills a tensor of zeros.
_NUDGE = 0.01


@dataclass(frozen=True, eq=False)
class Outcome:
    """A loss and its sketched gradients. Either may be NaN or infinite."""

    loss: float
    sketches: Arrays


def implementation(adapter: Adapter, preflight: Preflight) -> Implementation:
    """This side, whose precision is that of its narrowest weights unless it states a coarser."""
    weights = [spec for spec in adapter.schema().parameters if spec.role != "buffer"]
    used = [preflight.precision or "fp32", *(_NARROW.get(one.dtype, "fp32") for one in weights)]
    precision = max(used, key=PRECISIONS.index)
    return Implementation(
        framework=adapter.framework, revision=preflight.revision, precision=precision
    )


def reference_weights(adapter: Adapter) -> tuple[tuple[ParameterSpec, ...], Arrays]:
    """The point to compare at: the model's buffers, and its trainable tensors in bfloat16.

    Nodes of every precision can hold those exactly. Tensors of zeros get small values, since
    behind a zero, such as LoRA's B at the start, every implementation has the same gradient.
    """
    specs, weights, generator = [], {}, np.random.default_rng(0)
    for spec in adapter.schema().parameters:
        if spec.role == "frozen":
            continue
        values, dtype = adapter.snapshot([spec.name])[spec.name].to_numpy(), spec.dtype
        if spec.role == "trainable":
            if not values.any():
                values = np.asarray(_NUDGE * generator.standard_normal(spec.shape, np.float32))
            values, dtype = values.astype(DTYPES["BF16"]), "BF16"
        specs.append(ParameterSpec(spec.name, dtype, values.shape, spec.role, opaque=spec.opaque))
        weights[spec.name] = values
    return tuple(specs), weights


def require_same_tensors(adapter: Adapter, spec: Spec) -> None:
    """Raise unless the model can take the reference's weights."""

    own = adapter.schema().parameters
    # A buffer of at most one value is a placeholder, which its first use resizes.
    buffers = [one for one in (*own, *spec.tensors) if one.role == "buffer"]
    shapeless = {one.name for one in buffers if one.size <= 1}

    def described(specs: tuple[ParameterSpec, ...]) -> set[str]:
        # Frameworks disagree on which counters to keep, and no output depends on them.
        synced = (one for one in specs if one.role != "frozen" and one.dtype in FLOAT_DTYPES)
        return {
            f"{one.name!r} {() if one.name in shapeless else one.shape} {one.role}"
            for one in synced
            if not one.opaque
        }

    ours, theirs = described(own), described(spec.tensors)
    if differing := sorted(ours ^ theirs):
        lines = (f"{one} is only {'here' if one in ours else 'there'}" for one in differing[:6])
        raise MismatchError(
            f"This model has other tensors than the reference: {'; '.join(lines)}. Match them"
            " with the adapter's rename and transpose."
        )


def evaluate(
    adapter: Adapter, function: Evaluate, weights: Arrays, batch: Batch, seed: str
) -> Outcome:
    """Call the user's function at ``weights``."""
    specs = adapter.schema().by_name()
    with _borrowed(adapter, specs, weights):
        result = function(adapter, {name: array.copy() for name, array in batch.items()})
        loss, gradients = _checked(result, specs)
        # Inside the block, as a gradient may be a view of the weights.
        with np.errstate(all="ignore"):
            return Outcome(loss, {n: sketch(g, f"{seed}/{n}") for n, g in gradients.items()})


@contextlib.contextmanager
def _borrowed(
    adapter: Adapter, specs: Mapping[str, ParameterSpec], weights: Arrays
) -> Iterator[None]:
    own = adapter.snapshot([name for name, spec in specs.items() if spec.role != "frozen"])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        lent = {name: weights[name] for name in own if name in weights}
        adapter.apply(
            {n: TensorBytes.from_numpy(a.astype(DTYPES[specs[n].dtype])) for n, a in lent.items()}
        )
        yield
    finally:
        adapter.apply(own)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _checked(result: object, specs: Mapping[str, ParameterSpec]) -> tuple[float, Arrays]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ConfigurationError(
            "A preflight function returns (loss, gradients by name), not this"
            f" {type(result).__name__}. Wrap a loss in gradientmail_torch.gradients or"
            " gradientmail_mlx.gradients."
        )
    loss, found = np.asarray(result[0]), result[1]
    if loss.size != 1 or not (loss.dtype.kind in "fiu" or loss.dtype == DTYPES["BF16"]):
        raise ConfigurationError(f"A preflight's loss must be one number, not {result[0]!r}.")
    gradients = {}
    for name, spec in specs.items():
        if spec.role == "trainable":
            if name not in found or np.shape(found[name]) != spec.shape:
                raise ConfigurationError(
                    f"The preflight function gave no gradient of shape {spec.shape} for {name!r}."
                    " Give one for every trainable tensor, under its stored name and in its layout."
                )
            gradients[name] = np.asarray(found[name])
    return float(loss.item()), gradients

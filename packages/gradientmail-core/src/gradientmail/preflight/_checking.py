"""Recording a reference, and checking an implementation against one."""

import math

import numpy as np

from gradientmail.adapters import adapt
from gradientmail.errors import ConfigurationError, MismatchError
from gradientmail.preflight import _evaluation
from gradientmail.preflight._evaluation import Outcome
from gradientmail.preflight._reference import Expected, Reference, Spec, digest, write_file
from gradientmail.preflight._report import CaseResult, Error, Report, problems
from gradientmail.preflight._settings import Preflight, Tolerance

# Some gradients are zero but for rounding, such as that of a bias before a normalisation. So no
# error is taken relative to less than this share of the RMS of all gradients, or than _TINY.
_FLOOR = 0.05
_TINY = 1e-12


def record(model: object, preflight: Preflight) -> Reference:
    """Evaluate ``model`` as the reference for others. It is left as it was.

    Raises:
        ConfigurationError: A case has no batch, is not finite, or does not repeat its own result.
    """
    adapter = adapt(model)
    tensors, weights = _evaluation.reference_weights(adapter)
    seed, batches, outcomes = digest(weights), {}, {}
    for name, case in preflight.cases.items():
        if case.batch is None:
            raise ConfigurationError(
                f"The preflight case {name!r} has no batch, and there is no reference to take one"
                " from. Give the founder a batch, and start it first."
            )
        batches[name] = case.batch
        outcomes[name] = _evaluation.evaluate(adapter, case.evaluate, weights, case.batch, seed)
    spec = Spec(
        implementation=_evaluation.implementation(adapter, preflight),
        tolerance=preflight.tolerance or Tolerance(),
        tensors=tensors,
        weights=seed,
        cases={
            name: Expected(input=digest(batch), batch=tuple(batch), loss=outcomes[name].loss)
            for name, batch in batches.items()
        },
    )
    reference = Reference(spec, weights, batches, {n: o.sketches for n, o in outcomes.items()})
    # A reference that its own author fails would shut everyone out of the run.
    if not (report := check(adapter, preflight, reference)).passed:
        raise ConfigurationError(
            f"This model does not repeat its own result. {report}\nMake the function finite and"
            " deterministic: no dropout, no sampling, and no data but the batch."
        )
    return reference


def check(model: object, preflight: Preflight, reference: Reference) -> Report:
    """Evaluate ``model`` at the reference's weights, and compare. It is left as it was."""
    adapter, spec = adapt(model), reference.spec
    if preflight.tolerance not in (None, spec.tolerance):
        raise MismatchError(
            f"The preflight has {preflight.tolerance} here, and {spec.tolerance} in the reference."
            " Leave tolerance out to take the reference's."
        )
    _evaluation.require_same_tensors(adapter, spec)
    results = {}
    for name, case in preflight.cases.items():
        if name in spec.cases:
            batch = reference.batches[name] if case.batch is None else case.batch
            found = _evaluation.evaluate(
                adapter, case.evaluate, reference.weights, batch, spec.weights
            )
            results[name] = _compared(reference, name, digest(batch), found)
    candidate = _evaluation.implementation(adapter, preflight)
    unknown = [f"the reference has no case {n!r}" for n in preflight.cases if n not in spec.cases]
    failures = (*problems(spec, candidate, results), *unknown)
    report = Report(
        passed=not failures,
        problems=failures,
        spec=spec.digest,
        reference=spec.implementation,
        candidate=candidate,
        tolerance=spec.tolerance,
        cases=results,
    )
    if preflight.report is not None:
        write_file(preflight.report, report.to_json().encode())
    return report


@np.errstate(all="ignore")
def _compared(reference: Reference, case: str, input: str, found: Outcome) -> CaseResult:
    sizes = {name: max(spec.size, 1) for name, spec in reference.spec.trainable.items()}
    loss, expected = reference.spec.cases[case].loss, reference.sketches[case]
    squares = {name: float(np.square(expected[name]).sum()) for name in sizes}
    overall = math.sqrt(sum(filter(math.isfinite, squares.values())) / (sum(sizes.values()) or 1))
    gradients = {
        name: _error(
            math.sqrt(np.square(found.sketches[name] - expected[name]).sum() / size),
            max(math.sqrt(squares[name] / size), _FLOOR * overall, _TINY),
        )
        for name, size in sizes.items()
    }
    return CaseResult(
        input=input,
        reference_loss=loss,
        loss=found.loss if math.isfinite(found.loss) else None,
        # Terms of either sign, as in a policy loss, can cancel to nearly nothing.
        loss_error=_error(abs(found.loss - loss), max(abs(loss), 1.0)),
        gradients=gradients,
    )


def _error(absolute: float, scale: float) -> Error | None:
    return Error(absolute, absolute / scale) if math.isfinite(absolute / scale) else None

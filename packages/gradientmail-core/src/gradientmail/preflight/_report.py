"""The result of a check, and its validation."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

import msgspec

from gradientmail.errors import ConfigurationError, MismatchError
from gradientmail.preflight._reference import Implementation, Reference, Spec, read_file
from gradientmail.preflight._settings import Tolerance

_CAVEAT = (
    "Passing is necessary and not sufficient: it shows agreement on these inputs at these weights,"
    " and nothing about other inputs, the data or the optimizer."
)
_SHOWN = 5

_Size = Annotated[float, msgspec.Meta(ge=0)]


class Error(msgspec.Struct, frozen=True):
    """How far a loss or a gradient lies from the reference's. ``absolute`` is an RMS."""

    absolute: _Size
    relative: _Size


class CaseResult(msgspec.Struct, frozen=True, kw_only=True):
    """One case. None stands for what was NaN or infinite, and fails.

    Attributes:
        input: The SHA-256 of the batch.
        gradients: The error of each trainable tensor's gradient.
    """

    input: str
    reference_loss: float
    loss: float | None
    loss_error: Error | None
    gradients: dict[str, Error | None]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """A candidate implementation against a reference. ``str`` gives the verdict in a few lines.

    Attributes:
        problems: Why it did not pass, if it did not.
        spec: The SHA-256 of the reference's description, which covers its weights and inputs.
    """

    passed: bool
    problems: tuple[str, ...]
    caveat: str = _CAVEAT
    spec: str
    reference: Implementation
    candidate: Implementation
    tolerance: Tolerance
    cases: dict[str, CaseResult]

    def to_json(self) -> str:
        """Strict JSON, which ``load`` reads."""
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The report in a file. Its verdict is only a claim until ``validate`` has passed."""
        try:
            return msgspec.json.decode(read_file(Path(path)), type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ConfigurationError(
                f"{os.fspath(path)} is not a preflight report ({error}). Run the check again."
            ) from None

    def validate(self, reference: Reference) -> None:
        """Raise ``PreflightError`` unless the figures pass every case of this very reference."""
        found = list(problems(reference.spec, self.candidate, self.cases))
        if self.spec != reference.spec.digest:
            found.insert(0, "the report was made against another reference")
        if found:
            failed = msgspec.structs.replace(self, passed=False, problems=tuple(found))
            raise PreflightError(str(failed), failed)

    def __str__(self) -> str:
        sides = f"{_named(self.candidate)} against {_named(self.reference)}"
        if self.passed:
            return f"The preflight of {sides} passed. {self.caveat}"
        return f"The preflight of {sides} failed:" + "".join(f"\n  {p}" for p in self.problems)


class PreflightError(MismatchError):
    """This implementation does not compute what the reference did. ``report`` has the figures."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


def problems(spec: Spec, candidate: Implementation, cases: dict[str, CaseResult]) -> Iterator[str]:
    """Everything in which the results fall short of the spec."""
    limit = spec.tolerance.relative(spec.implementation.precision, candidate.precision)
    for name, expected in spec.cases.items():
        if (result := cases.get(name)) is None:
            yield f"the case {name!r} is missing"
        elif result.input != expected.input:
            yield f"the case {name!r} has another input than the reference's: leave its batch out"
        elif absent := sorted(spec.trainable.keys() - result.gradients.keys()):
            yield f"the case {name!r} lacks the gradient of {absent[0]!r}"
        else:
            prefix = f"{name}: " if len(spec.cases) > 1 else ""
            yield from (prefix + line for line in _excesses(result, limit, spec.tolerance.absolute))


def _excesses(result: CaseResult, relative: float, absolute: float | None) -> Iterator[str]:
    def excess(error: Error | None) -> str | None:
        if error is None:
            return "is not finite"
        if not error.relative <= relative:
            return f"has a relative error of {error.relative:.3g} (the limit is {relative:g})"
        if absolute is not None and not error.absolute <= absolute:
            return f"has an absolute error of {error.absolute:.3g} (the limit is {absolute:g})"
        return None

    if found := excess(result.loss_error):
        yield f"the loss {found}"
    errors = sorted(result.gradients.items(), key=lambda x: (bool(x[1]), x[1] and -x[1].relative))
    lines = [f"the gradient of {name!r} {found}" for name, e in errors if (found := excess(e))]
    yield from lines[:_SHOWN]
    if len(lines) > _SHOWN:
        yield f"and {len(lines) - _SHOWN} more of {len(errors)} gradients"


def _named(side: Implementation) -> str:
    return " ".join(filter(None, (side.framework, side.precision, side.revision)))

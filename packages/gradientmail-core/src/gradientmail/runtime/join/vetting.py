"""The preflight's part in founding and joining. Evaluation runs on the caller's thread."""

import logging

from gradientmail.errors import MismatchError
from gradientmail.preflight import Preflight, PreflightError, Reference, check
from gradientmail.protocol.run import Run
from gradientmail.runtime.train.model import Model


def require_agreement(preflight: Preflight | None, run: Run) -> None:
    """Raise unless the learner and the run both have a preflight, or neither has."""
    if preflight is None and run.manifest.preflight:
        raise MismatchError(
            f"The run in {run.mailbox.url} admits only learners that pass its preflight. Pass"
            " preflight=Preflight(gradients(loss)), with Preflight from gradientmail.preflight and"
            " gradients from gradientmail_torch or gradientmail_mlx. The run supplies the batch."
        )
    if preflight is not None and not run.manifest.preflight:
        raise MismatchError(
            f"The run in {run.mailbox.url} was founded without a preflight, so there is nothing to"
            " check against. Leave preflight out, or start a new run in another location."
        )


def vet(model: Model, preflight: Preflight, reference: Reference, url: str) -> None:
    """Raise unless the model computes what the founder's did."""
    report = check(model.adapter, preflight, reference)
    if not report.passed:
        raise PreflightError(
            f"This model may not join {url}. {report}\nLook for a difference in activations,"
            " scales, layouts or the loss. Under autocast, state Preflight(precision=...).",
            report,
        )
    logging.getLogger("gradientmail").info("%s", report)

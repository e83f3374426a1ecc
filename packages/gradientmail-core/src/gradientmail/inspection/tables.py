"""A status as words and cells, the same in the terminal and on the page."""

from collections.abc import Callable

from gradientmail.display import counted, duration, percent, size
from gradientmail.inspection._looking.learners import LearnerStatus
from gradientmail.inspection._looking.status import Status

COLUMNS = (
    "learner",
    "framework",
    "state",
    "step",
    "uplink",
    "rounds",
    "committed",
    "weight",
    "loss",
)


def summary(status: Status) -> str:
    """What kind of run this is."""
    return (
        f"{status.parameters:,} parameters in {counted(status.fragments, 'fragment')},"
        f" codec {status.settings.get('codec')}, sync_every {status.settings.get('sync_every')}"
    )


def figures(status: Status) -> dict[str, str]:
    """The headline figures, by label."""
    stored = size(sum(status.storage.values()))
    return {
        "rounds": f"{status.rounds:,}",
        "samples": f"{status.samples:,}",
        "loss": _known(status.loss, "{:.4g}".format),
        "steps a sync": _known(status.effective_sync_every, "{:,.0f}".format),
        "time a sync": _known(status.cycle_seconds, duration),
        "run time": duration(status.elapsed),
        "stored": stored if status.storage_complete else f"over {stored}",
    }


def cells(learner: LearnerStatus) -> tuple[str, ...]:
    """One learner, under ``COLUMNS``."""
    about = "" if learner.committed_exact else "~"
    return (
        learner.learner,
        learner.framework or "-",
        learner.state,
        _known(learner.step_seconds, duration),
        _known(learner.upload_speed, lambda speed: f"{size(speed)}/s"),
        _known(learner.round_share, "{:.0%}".format),
        _known(learner.committed_share, lambda share: f"{about}{share:.0%}"),
        _known(learner.weight_share, percent),
        _known(learner.loss, "{:.4g}".format),
    )


def _known(value: float | None, show: Callable[[float], str]) -> str:
    return "-" if value is None else show(value)

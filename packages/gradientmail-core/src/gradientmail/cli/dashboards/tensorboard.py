"""Event files for TensorBoard, written by its own library, which needs no framework."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboard.summary import Writer

from gradientmail.cli.dashboards.base import Dashboard, values_of
from gradientmail.errors import ConfigurationError
from gradientmail.inspection import Evaluation


class TensorBoard(Dashboard):
    """Writes ``RUN/training`` and ``RUN/evaluations`` in a folder.

    TensorBoard takes a step that goes back for a restart, and drops the points after it. So the
    evaluations have a file of their own, which is written anew when one comes out of order. A
    watcher that starts does the same, and needs no memory of what an earlier one has drawn.
    """

    def __init__(self, folder: Path, run: str) -> None:
        self._folder = folder.absolute() / run[:8]
        self._training = self._writer("training")
        self._evaluating: Writer | None = None
        self._drawn: list[Evaluation] = []

    def add_figures(self, steps: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._training.add_scalar(name, value, steps)
        self._training.flush()

    def add_evaluations(self, evaluations: Sequence[Evaluation]) -> None:
        fresh = sorted(evaluations, key=_place)
        in_order = bool(self._drawn) and self._drawn[-1].steps <= fresh[0].steps
        self._drawn = sorted([*self._drawn, *fresh], key=_place)
        if self._evaluating is not None and in_order:
            _write(self._evaluating, fresh)
            return
        if self._evaluating is not None:
            self._evaluating.close()
            self._evaluating = None
        replaced = list((self._folder / "evaluations").glob("events.out.tfevents.*"))
        self._evaluating = self._writer("evaluations")
        _write(self._evaluating, self._drawn)
        for path in replaced:
            path.unlink(missing_ok=True)

    def close(self) -> None:
        self._training.close()
        if self._evaluating is not None:
            self._evaluating.close()

    def _writer(self, name: str) -> Writer:
        try:
            return Writer(str(self._folder / name))
        except OSError as error:
            raise ConfigurationError(f"Cannot write TensorBoard's files: {error}.") from error


def _place(evaluation: Evaluation) -> tuple[int, int]:
    return evaluation.steps, evaluation.round


def _write(writer: Writer, evaluations: Sequence[Evaluation]) -> None:
    for evaluation in evaluations:
        for name, value in values_of(evaluation).items():
            writer.add_scalar(name, value, evaluation.steps)
    writer.flush()

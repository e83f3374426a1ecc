"""What ``watch`` needs of a place that draws metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from gradientmail.inspection import Evaluation


class Dashboard(ABC):
    """One run's charts.

    Attributes:
        evaluations: The number of the last evaluation that it holds.
    """

    evaluations = 0

    @abstractmethod
    def add_figures(self, steps: int, figures: Mapping[str, float]) -> None:
        """Draw the run as it is now."""

    @abstractmethod
    def add_evaluations(self, evaluations: Sequence[Evaluation]) -> None:
        """Draw further evaluations, which may be of earlier steps than those before them."""

    @abstractmethod
    def close(self) -> None:
        """Flush everything."""


def values_of(evaluation: Evaluation) -> dict[str, float]:
    """An evaluation's metrics, under the names of their charts."""
    metrics = evaluation.metrics.items()
    return {f"eval/{name}": math.nan if value is None else value for name, value in metrics}

"""Whether two models really differ, from their scores on the same held-out examples."""

from gradientmail.comparison._compare import Comparison, Difference, Input, compare
from gradientmail.comparison._reading import read_scores
from gradientmail.comparison._scores import Scores

__all__ = ["Comparison", "Difference", "Input", "Scores", "compare", "read_scores"]

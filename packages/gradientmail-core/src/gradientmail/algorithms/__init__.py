"""Merging, outer optimization and the settings that choose among them. No I/O, no framework."""

from gradientmail.algorithms.diloco import DiLoCo
from gradientmail.algorithms.merges import (
    ClippedMean,
    Median,
    Merge,
    MergeInputs,
    RadialDirectional,
    TrimmedMean,
    WeightedMean,
)
from gradientmail.algorithms.outer import Nesterov, OuterOptimizer

__all__ = [
    "ClippedMean",
    "DiLoCo",
    "Median",
    "Merge",
    "MergeInputs",
    "Nesterov",
    "OuterOptimizer",
    "RadialDirectional",
    "TrimmedMean",
    "WeightedMean",
]

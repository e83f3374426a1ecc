"""Checking that two implementations compute the same loss and gradients.

Pass a ``Preflight`` to ``Session``. Without a run, ``record`` one implementation and ``check``
the other against it.
"""

from gradientmail.preflight._checking import check, record
from gradientmail.preflight._reference import Reference
from gradientmail.preflight._report import PreflightError, Report
from gradientmail.preflight._settings import Batch, Case, Evaluate, Preflight, Tolerance

__all__ = [
    "Batch",
    "Case",
    "Evaluate",
    "Preflight",
    "PreflightError",
    "Reference",
    "Report",
    "Tolerance",
    "check",
    "record",
]

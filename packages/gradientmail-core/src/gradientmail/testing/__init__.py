"""Tools for testing plugins and trainers. The suites need pytest."""

import importlib
from typing import TYPE_CHECKING

from gradientmail.testing.faults import Faults, FaultyMailbox

if TYPE_CHECKING:
    from gradientmail.testing.adapters import AdapterSuite
    from gradientmail.testing.mailboxes import MailboxSuite

__all__ = ["AdapterSuite", "Faults", "FaultyMailbox", "MailboxSuite"]

_SUITES = {"AdapterSuite": "adapters", "MailboxSuite": "mailboxes"}


def __getattr__(name: str) -> object:
    if name not in _SUITES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_SUITES[name]}"), name)

"""See, export, audit and rescue a run from its mailbox alone, without the model's code.

Every function blocks, and also works inside a running event loop. Those that take long call
``on_progress(task, done, total)``, on a background thread.
"""

from gradientmail.inspection._audit import Audit, Problem
from gradientmail.inspection._doctor import Check, Diagnosis, doctor
from gradientmail.inspection._export import Export, export
from gradientmail.inspection._fork import Fork, fork
from gradientmail.inspection._gc import Collection, gc
from gradientmail.inspection._learners import LearnerStatus
from gradientmail.inspection._pins import CheckpointInfo, checkpoints, pin, unpin
from gradientmail.inspection._planning import Link, Plan
from gradientmail.inspection._preflight import preflight_reference
from gradientmail.inspection._receipt import Receipt
from gradientmail.inspection._report import Report, report
from gradientmail.inspection._status import Status, status, watch
from gradientmail.inspection._verify import verify
from gradientmail.inspection._verify_file import verify_file

__all__ = [
    "Audit",
    "Check",
    "CheckpointInfo",
    "Collection",
    "Diagnosis",
    "Export",
    "Fork",
    "LearnerStatus",
    "Link",
    "Plan",
    "Problem",
    "Receipt",
    "Report",
    "Status",
    "checkpoints",
    "doctor",
    "export",
    "fork",
    "gc",
    "pin",
    "preflight_reference",
    "report",
    "status",
    "unpin",
    "verify",
    "verify_file",
    "watch",
]

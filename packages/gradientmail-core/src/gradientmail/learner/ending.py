"""How a learner's last work reaches the run: the weights first, and then the optimizer state."""

from gradientmail.learner import tenancy
from gradientmail.learner.background import drive
from gradientmail.learner.commit import Commit, StoredCommit
from gradientmail.learner.saving import Saver
from gradientmail.runtime import leaving
from gradientmail.runtime.follow.replicas import round_held
from gradientmail.runtime.train.trainer import Trainer


def hurry(trainer: Trainer, saver: Saver | None) -> None:
    """From now on, leave within ``signal_timeout``."""
    leaving.hurry(trainer)
    if saver:
        saver.leave_within(trainer.node.member.options.signal_timeout)


def flush(trainer: Trainer, saver: Saver | None, timeout: float) -> Commit:
    """Commit the remaining work, and leave. Gives the commit that the model then holds."""
    if saver:
        saver.leave_within(timeout)
    drive(leaving.leave(trainer, timeout, exempt=tenancy.on_this_thread()))
    if saver:
        saver.save_last()
    member = trainer.node.member
    anchors = [account.anchor for account in trainer.accounts]
    return StoredCommit(member.run, round_held(member.run, anchors), member.learner, ())

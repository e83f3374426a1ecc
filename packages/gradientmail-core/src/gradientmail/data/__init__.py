"""Sharing a data set between the learners of a run."""

from gradientmail.data._blocking import WorkQueue, claim_rank

__all__ = ["WorkQueue", "claim_rank"]

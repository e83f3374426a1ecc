"""A learner on real threads."""

from gradientmail.learner.learner import Learner

__all__ = ["Learner"]

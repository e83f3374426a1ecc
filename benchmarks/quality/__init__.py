"""Held-out loss through real sessions, beside data-parallel training and one learner alone."""

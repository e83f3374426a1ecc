"""A learner's own deltas, from the draft to the round that settles it."""

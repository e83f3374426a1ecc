"""Rollouts of a linear-softmax policy, as batches for a preflight."""

import numpy as np

FEATURES, ACTIONS = 6, 5
GROUPS, GROUP_SIZE, LONGEST = 2, 4, 7

_random = np.random.default_rng(0)
# Sixteenths survive the reference's rounding to bfloat16, so that on-policy is exactly that.
WEIGHT = (_random.integers(-12, 13, (ACTIONS, FEATURES)) / 16).astype(np.float32)
_STALE, _TEACHER = WEIGHT + _random.normal(0, 0.3, (2, ACTIONS, FEATURES))


def log_softmax(features, weight):
    logits = features @ weight.T
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def rollouts(*, stale: bool, packed: bool, equal_rewards: bool = False) -> dict[str, np.ndarray]:
    """Groups of sequences of unequal lengths, whose first token is a prompt and is masked.

    ``old`` and ``teacher`` are the log-probabilities of the actions under the policy that sampled
    them and under the teacher. ``sequence`` says which reward each token belongs to.
    """
    random, count = np.random.default_rng(1), GROUPS * GROUP_SIZE
    features = random.normal(size=(count, LONGEST, FEATURES))
    sampler = log_softmax(features, _STALE if stale else WEIGHT)
    actions = np.argmax(sampler + random.gumbel(size=sampler.shape), axis=-1)
    positions = np.arange(LONGEST)
    present = positions < random.integers(2, LONGEST + 1, (count, 1))

    def chosen(log_probabilities):
        return np.take_along_axis(log_probabilities, actions[..., None], -1)[..., 0]

    tokens = {
        "features": features.astype(np.float32),
        "actions": actions,
        "old": chosen(sampler).astype(np.float32),
        "teacher": chosen(log_softmax(features, _TEACHER)).astype(np.float32),
        "mask": (present & (positions > 0)).astype(np.float32),
        "sequence": np.broadcast_to(np.arange(count)[:, None], present.shape),
    }
    if packed:
        tokens = {name: array[present][None] for name, array in tokens.items()}
    rewards = random.random((GROUPS, GROUP_SIZE), np.float32)
    return {**tokens, "rewards": np.ones_like(rewards) if equal_rewards else rewards}

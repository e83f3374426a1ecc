"""Outer optimizers. Every node replays them, and must get the same bytes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from gradientmail import plugins
from gradientmail.backends import Array, Namespace

FLUSH = 2.0**-70


class OuterOptimizer(ABC):
    """A pure, elementwise step over explicit state.

    Use single IEEE operations only: no reductions and nothing fused. Pass every result through
    ``flush``, because devices differ on subnormal numbers.
    """

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many arrays of state the optimizer keeps. Each starts at zero."""

    @abstractmethod
    def step(
        self, xp: Namespace, weights: Array, state: Sequence[Array], delta: Array
    ) -> tuple[Array, Sequence[Array]]:
        """One block of the new weights and state. The arguments must not be written."""

    @staticmethod
    def flush(values: Array) -> Array:
        """Round magnitudes below 2**-45 to multiples of 2**-94, in place. None stays subnormal."""
        values += FLUSH
        values -= FLUSH
        return values


@dataclass(frozen=True)
class Nesterov(OuterOptimizer):
    """``m = momentum * m + delta``, then ``weights -= lr * (delta + momentum * m)``.

    This is ``torch.optim.SGD(nesterov=True)``, the outer optimizer of DiLoCo. Without momentum it
    is plain SGD and keeps no state.
    """

    lr: float
    momentum: float

    @property
    def slots(self) -> int:
        return 1 if self.momentum else 0

    def step(
        self, xp: Namespace, weights: Array, state: Sequence[Array], delta: Array
    ) -> tuple[Array, Sequence[Array]]:
        if not self.momentum:
            return self._descend(weights, delta * -self.lr), ()
        velocity = state[0] * self.momentum
        velocity += delta
        velocity = self.flush(velocity)
        move = velocity * self.momentum
        move += delta
        move *= -self.lr
        return self._descend(weights, move), (velocity,)

    def _descend(self, weights: Array, move: Array) -> Array:
        move += weights
        return self.flush(move)


class OuterStep(Struct, frozen=True, kw_only=True):
    """The outer optimizer that replays an update. State that it does not use stays as it is."""

    optimizer: str
    lr: float
    momentum: float


def optimizer_named(name: str, lr: float, momentum: float) -> OuterOptimizer:
    """The outer optimizer that a plugin registered under ``name``."""
    factory = plugins.factory("optimizers", name, f"the outer optimizer {name!r}")
    optimizer: OuterOptimizer = factory(lr=lr, momentum=momentum)
    return optimizer

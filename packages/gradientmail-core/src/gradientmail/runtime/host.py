"""How the training thread reaches a node's event loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Host(ABC):
    """The event loop that a node lives on, as seen from the training thread.

    The trainer's waits are coroutines that await only ``call``. A real host blocks the thread
    there, and a simulated one suspends, so both run the same code.
    """

    @abstractmethod
    def post(self, callback: Callable[[], object]) -> None:
        """Run ``callback`` on the loop, soon."""

    @abstractmethod
    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run ``work`` on the loop, and give its result."""

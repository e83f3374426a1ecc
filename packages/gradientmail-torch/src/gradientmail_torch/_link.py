"""What the trainer callbacks share: a session that lasts as long as one training run."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

import gradientmail as gm
from gradientmail.errors import ConfigurationError
from gradientmail_torch.adapter import TorchAdapter
from gradientmail_torch.island import Island


class Link:
    """Once it is closed, its methods do nothing.

    Attributes:
        session: The newest session, which is an ``Island`` if the job has several ranks.
        active: Whether it is open.
    """

    def __init__(
        self, learners: int, adapter_options: Mapping[str, Any] | None, arguments: dict[str, Any]
    ) -> None:
        self.session: gm.Session | Island | None = None
        self.active = False
        self._learners, self._arguments = learners, arguments
        self._adapter_options = dict(adapter_options or {})

    def join(self, model: torch.nn.Module, deepspeed: bool) -> None:
        if deepspeed:
            raise ConfigurationError(
                "DeepSpeed keeps its own copy of the weights, which would undo every commit. Train"
                " with DDP or FSDP2."
            )
        self.abandon()
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.session = Island(model, adapter_options=self._adapter_options, **self._arguments)
        else:
            adapter = TorchAdapter(model, **self._adapter_options)
            self.session = gm.Session(adapter, **self._arguments)
        self.active = True
        try:
            self.session.wait_for(learners=self._learners)
        except BaseException as error:
            self.leave_after(error)
            raise

    def step(self, samples: int, loss: Any) -> None:
        if self.session and self.active:
            try:
                self.session.step(samples=samples, loss=loss)
            except BaseException as error:
                self.leave_after(error)
                raise

    def metrics(self) -> dict[str, float]:
        """The run's progress, under the names that a logger shows."""
        progress = self.session.progress if self.session else gm.Progress()
        return {f"gradientmail/{name}": value for name, value in vars(progress).items()}

    def close(self) -> None:
        if self.session and self.active:
            self.active = False
            self.session.close()

    def abandon(self) -> None:
        if self.session and self.active:
            self.active = False
            self.session.abandon()

    def leave_after(self, error: BaseException, signalled: bool = False) -> None:
        """Flush in haste after a signal. An island cannot: the other ranks may not have had it."""
        signalled = signalled or isinstance(error, KeyboardInterrupt)
        if signalled and self.active and isinstance(self.session, gm.Session):
            self.active = False
            self.session.hurry()
        else:
            self.abandon()

"""A callback for Lightning."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.hooks import RemovableHandle

import gradientmail as gm
from gradientmail.errors import MissingPluginError
from gradientmail_torch._link import Link
from gradientmail_torch.island import Island

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy
    from lightning.pytorch.utilities.data import extract_batch_size
except ModuleNotFoundError as error:
    raise MissingPluginError(
        f"This callback needs {error.name}. Install gradientmail-torch[lightning]."
    ) from error

__all__ = ["GradientMailCallback"]


class GradientMailCallback(Callback):
    """Makes ``trainer.fit()`` a learner of a run.

    ::

        trainer = Trainer(callbacks=[GradientMailCallback(mailbox="s3://bucket/run")])

    Args:
        learners: Wait for so many learners before the first step.
        samples: Counts the examples or tokens in a batch. The default is Lightning's batch size.
        adapter_options: The keywords of ``TorchAdapter``, such as ``rename``.
        arguments: The keywords of ``gm.Session``.
    """

    def __init__(
        self,
        *,
        learners: int = 1,
        samples: Callable[[Any], int] = extract_batch_size,
        adapter_options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self._link, self._count = Link(learners, adapter_options, arguments), samples
        self._samples = self._global_step = 0
        self._stepped = False
        self._hooks: list[RemovableHandle] = []

    @property
    def session(self) -> gm.Session | Island | None:
        """The session, once training has begun."""
        return self._link.session

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._link.join(pl_module, deepspeed=isinstance(trainer.strategy, DeepSpeedStrategy))
        self._samples, self._global_step = 0, trainer.global_step
        # global_step also counts the steps that a GradScaler skips.
        self._hooks = [each.register_step_post_hook(self._on_step) for each in trainer.optimizers]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._samples += self._count(batch)
        if self._stepped:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if loss is not None and pl_module.automatic_optimization:
                # Lightning has divided it, for the backward pass.
                loss = loss * trainer.accumulate_grad_batches
            self._link.step(self._samples, loss)
        if self._stepped or trainer.global_step != self._global_step:
            self._samples, self._global_step, self._stepped = 0, trainer.global_step, False
            every = trainer.log_every_n_steps  # type: ignore[attr-defined]
            if every and trainer.global_step % every == 0:
                self._log(trainer)
        # Checkpoint callbacks come last in every hook, so the final checkpoint follows this.
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step >= trainer.max_steps > 0 or (last_epoch and trainer.is_last_batch):
            self._close(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._unhook()
        # Lightning turns SIGTERM into SystemExit, which deserves the same hasty flush as Ctrl-C.
        self._link.leave_after(exception, signalled=trainer.received_sigterm)

    def _on_step(self, *_: object) -> None:
        self._stepped = True

    def _close(self, trainer: Trainer) -> None:
        if self._link.active:
            self._unhook()
            self._link.close()
            self._log(trainer)

    def _log(self, trainer: Trainer) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(self._link.metrics(), step=trainer.global_step)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

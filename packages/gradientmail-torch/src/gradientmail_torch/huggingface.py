"""A callback for the Hugging Face ``Trainer``."""

from collections.abc import Mapping
from typing import Any

import gradientmail as gm
from gradientmail.errors import MissingPluginError
from gradientmail_torch._link import Link
from gradientmail_torch.island import Island

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise MissingPluginError(
        f"This callback needs {error.name}. Install gradientmail-torch[transformers]."
    ) from error

__all__ = ["GradientMailCallback"]


class GradientMailCallback(TrainerCallback):
    """Makes ``trainer.train()`` a learner of a run.

    ::

        trainer.add_callback(GradientMailCallback(trainer, mailbox="s3://bucket/run"))

    Args:
        trainer: A callback is not otherwise told of skipped steps, and cannot log.
        learners: Wait for so many learners before the first step.
        adapter_options: The keywords of ``TorchAdapter``, such as ``rename``.
        arguments: The keywords of ``gm.Session``.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        learners: int = 1,
        adapter_options: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self._trainer, self._link = trainer, Link(learners, adapter_options, arguments)
        self._batches = 0
        self._loss: float | None = None

    @property
    def session(self) -> gm.Session | Island | None:
        """The session, once training has begun."""
        return self._link.session

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches, self._loss = 0, None
        self._link.join(kwargs["model"], deepspeed=self._trainer.is_deepspeed_enabled)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        batches, self._batches = self._batches + 1, 0
        if not self._trainer.accelerator.optimizer_step_was_skipped:
            self._link.step(batches * args.train_batch_size, self._loss)
        # The last step's evaluation and checkpoint follow at once.
        if control.should_training_stop:
            self._link.close()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop:
            self._link.close()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        # The summary precedes load_best_model_at_end, whose older weights must not pass for work.
        if "train_runtime" in logs:
            self._link.close()
        if "loss" in logs or "train_runtime" in logs:
            self._loss = logs.get("loss")
            # The loggers come before this callback, and would miss an addition to ``logs``.
            self._trainer.log(self._link.metrics())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._link.close()

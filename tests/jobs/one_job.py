"""An ordinary script for either trainer, with ``one_job=True``. It writes down what it did.

Usage: one_job.py huggingface|lightning OUTPUT JSON-SETTINGS
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

import gradientmail as gm

EXAMPLES = 600
RATE = 0.02


class Regression(torch.nn.Module):
    """Notes the examples and the learning rate of each step, and the weights that it evaluates."""

    def __init__(self, folder, step_seconds=0.0):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)
        self.folder, self.step_seconds = folder, step_seconds
        self.batches, self.rates, self.evaluated = [], [], []
        self.optimizer = lambda: None

    def forward(self, x, return_loss=True):
        if self.training:
            self.batches.append(x[:, 0].mul(EXAMPLES).round().int().tolist())
            self.rates.append(self.optimizer().param_groups[0]["lr"])
            (self.folder / f"steps-{rank()}").write_text(str(len(self.batches)))
            time.sleep(self.step_seconds)
        else:
            self.evaluated.append(values(self))
        return {"loss": (self.linear(x) - 3).square().mean()}


def rank():
    return int(os.environ.get("RANK", 0))


def values(model):
    return [value.item() for tensor in model.parameters() for value in tensor.flatten()]


def examples(count=EXAMPLES):
    return [{"x": torch.tensor([index / EXAMPLES, 1.0])} for index in range(count)]


def huggingface(
    net, folder, link, steps=-1, epochs=3, batch=4, evaluate_every=None, workers=0, **_
):
    import transformers

    from gradientmail_torch.huggingface import GradientMailCallback

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        num_train_epochs=epochs,
        per_device_train_batch_size=batch,
        learning_rate=RATE,
        eval_strategy="steps" if evaluate_every else "no",
        eval_steps=evaluate_every,
        dataloader_num_workers=workers,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        net, arguments, train_dataset=examples(), eval_dataset=examples(8)
    )
    trainer.add_callback(callback := GradientMailCallback(trainer, **link))
    net.optimizer = lambda: trainer.optimizer
    return trainer.train, callback


def lightning(
    net, folder, link, steps=-1, epochs=None, batch=4, evaluate_every=None, workers=0, shuffle=True
):
    import lightning

    from gradientmail_torch.lightning import GradientMailCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            self.log("train_loss", loss := self.net(**batch)["loss"])
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.net(**batch)["loss"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=RATE)
            # Unlike the Hugging Face schedules, this derives each rate from the last one.
            length = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, length)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    lightning.seed_everything(42)
    callback = GradientMailCallback(adapter_options={"rename": {"net.*": "*"}}, **link)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        callbacks=[callback],
        max_steps=steps,
        max_epochs=epochs,
        val_check_interval=evaluate_every,
        limit_val_batches=1 if evaluate_every else 0,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    net.optimizer = lambda: trainer.optimizers[0]
    loaders = [
        torch.utils.data.DataLoader(examples(), batch, shuffle=shuffle, num_workers=workers),
        torch.utils.data.DataLoader(examples(8), 8),
    ]
    return lambda: trainer.fit(Module(), *loaders), callback


def prepare(kind, folder, mailbox=None, step_seconds=0.0, link=None, **settings):
    """The model, a function that trains it, and the callback."""
    folder.mkdir(exist_ok=True)
    net = Regression(folder, step_seconds)
    link = {
        "mailbox": mailbox,
        "learner_id": folder.name,
        "algorithm": gm.DiLoCo(sync_every=10, fragments=2),
        "one_job": True,
        **(link or {}),
    }
    return net, *{"huggingface": huggingface, "lightning": lightning}[kind](
        net, folder, link, **settings
    )


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    settings = json.loads(sys.argv[3])
    gate = settings.pop("gate", None)
    net, train, _ = prepare(sys.argv[1], folder, **settings)
    (folder / "ready").touch()
    while gate and not Path(gate).exists():
        time.sleep(0.01)
    try:
        train()
    finally:
        done = {"batches": net.batches, "rates": net.rates, "weights": values(net)}
        (folder / f"done-{rank()}.json").write_text(json.dumps(done))

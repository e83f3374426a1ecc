"""Fine-tuning pretrained models on the standard library's source. Dropout is off."""

import functools
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks.quality.task import ModuleTask
from benchmarks.quality.text import sources

_TOKENS = 24
_CLASSES = 32


@dataclass(frozen=True, kw_only=True)
class Lora(ModuleTask):
    """LoRA of rank 8 on distilgpt2's attention. Every fourth file is held out."""

    name = "lora"
    base = "distilbert/distilgpt2"
    batch = 2
    lr: float = 2e-3

    def build(self):
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.base), config).eval()

    def examples(self):
        return (torch.cat([rows for n, rows in enumerate(_windows(self.base)) if n % 4]),)

    def held_out(self):
        return [(_spread(rows, 12),) for rows in _windows(self.base)[::4]]

    def loss(self, module, tokens):
        return module(tokens, labels=tokens).loss


@dataclass(frozen=True, kw_only=True)
class Encoder(ModuleTask):
    """All of MiniLM learns which of the 32 longest files a window is from.

    Every fifth window is held out.
    """

    name = "encoder"
    base = "sentence-transformers/all-MiniLM-L6-v2"
    batch = 4
    lr: float = 1e-4

    def build(self):
        from transformers import AutoModelForSequenceClassification as Classifier

        return Classifier.from_pretrained(self.base, num_labels=_CLASSES).eval()

    def examples(self):
        files = [rows[torch.arange(len(rows)) % 5 != 0] for rows in self._files()]
        labels = [torch.full((len(rows),), label) for label, rows in enumerate(files)]
        return torch.cat(files), torch.cat(labels)

    def held_out(self):
        files = [_spread(rows[::5], 48) for rows in self._files()]
        return [(rows, torch.full((len(rows),), label)) for label, rows in enumerate(files)]

    def loss(self, module, tokens, labels):
        return nn.functional.cross_entropy(module(tokens).logits, labels)

    def _files(self) -> list[torch.Tensor]:
        """The same number of windows from each."""
        longest = sorted(_windows(self.base), key=len)[-_CLASSES:]
        return [rows[: len(longest[0])] for rows in longest]


@functools.cache
def _windows(model: str) -> list[torch.Tensor]:
    """Each file, as rows of tokens that do not overlap."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    files = [tokenizer(source.decode(), verbose=False).input_ids for source in sources()]
    return [torch.tensor(ids[: len(ids) // _TOKENS * _TOKENS]).view(-1, _TOKENS) for ids in files]


def _spread(rows: torch.Tensor, count: int) -> torch.Tensor:
    return rows[torch.linspace(0, len(rows) - 1, count).long()]

"""Measure how far honest and changed versions of a language model lie from a float32 reference."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from gradientmail.preflight import Preflight, check, record
from gradientmail_torch import gradients

TEXT = (
    "Learners train on their own and exchange one fragment of the model at a time. Their only"
    " channel is a mailbox: a bucket, a folder or memory. There is no server and no inbound port."
)
CANDIDATES = {
    "another attention kernel": {"attn_implementation": "eager"},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "lora_alpha 20 for 16": {"alpha": 20},
    "lora_alpha 32 for 16": {"alpha": 32},
    "GELU for SiLU": {"hidden_act": "gelu"},
}


def build(name, alpha=16, dtype=torch.float32, **changes):
    base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **changes)
    config = LoraConfig(r=8, lora_alpha=alpha, target_modules=["q_proj", "v_proj"])
    return get_peft_model(base, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    torch.manual_seed(0)
    preflight = Preflight(
        gradients(lambda model, batch: model(batch["ids"], labels=batch["ids"]).loss),
        {"ids": AutoTokenizer.from_pretrained(name)([TEXT]).input_ids},
    )
    reference = record(build(name), preflight)
    for label, changes in CANDIDATES.items():
        report = check(build(name, **changes), preflight, reference)
        worst = max(error.relative for error in report.cases["default"].gradients.values())
        print(f"{label:26}{worst:10.2g}  {'admitted' if report.passed else 'refused'}", flush=True)


if __name__ == "__main__":
    main()

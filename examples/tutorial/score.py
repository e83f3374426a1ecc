"""Load an exported adapter as any user of peft would. This needs no gradientmail."""

import sys

from peft import AutoPeftModelForCausalLM
from texts import held_out_loss
from transformers import AutoTokenizer

folder = sys.argv[1]
model = AutoPeftModelForCausalLM.from_pretrained(folder)
print(held_out_loss(model, AutoTokenizer.from_pretrained(folder)))

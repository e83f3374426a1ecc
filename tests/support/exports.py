"""Tiny models of transformers, and runs of one learner whose exports are compared with it."""

import tokenizers
import torch
import transformers

import gradientmail as gm

TOKENS = torch.tensor([[5, 17, 3, 42, 8, 23, 60, 11]])
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}


def language_model(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokenizer(*words):
    vocabulary = {word: index for index, word in enumerate(("?", *words))}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template="{{ 1 }}")


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def join(model, mailbox, **arguments):
    algorithm = gm.DiLoCo(sync_every=2, fragments=2)
    return gm.Session(model, mailbox=mailbox, algorithm=algorithm, poll_interval=0.005, **arguments)


def trained(model, mailbox, adapter=None):
    """Moves every trainable tensor, also those that a gradient would leave at zero."""
    with join(adapter or model, mailbox) as session, torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        session.step()
    return model

"""Train a byte-level GPT in MLX, together with whoever else uses the mailbox."""

import time

import mlx.core as mx
from corpus import CONTEXT, Corpus
from mlx import nn, optimizers
from settings import ALGORITHM, DEPTH, HEADS, LEARNING_RATE, WIDTH, parse_options, print_progress

import gradientmail as gm


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def __call__(self, x):
        qkv = self.qkv(self.norm(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scale = q.shape[-1] ** -0.5
        heads = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal")
        x = x + self.out(heads.swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def loss_of(model, windows):
    windows = mx.array(windows)
    return nn.losses.cross_entropy(model(windows[:, :-1]), windows[:, 1:], reduction="mean")


def train(model, options, on_step=print_progress, on_event=None):
    """Join, train and leave. Returns the held-out loss of the weights that this node joined at."""
    corpus = Corpus(options.text)
    optimizer = optimizers.AdamW(LEARNING_RATE, bias_correction=True)
    loss_and_gradients = nn.value_and_grad(model, loss_of)
    with gm.Session(
        model,
        algorithm=ALGORITHM,
        mailbox=options.mailbox,
        learner_id=options.id,
        on_event=on_event,
    ) as session:
        before = loss_of(model, corpus.held_out()).item()
        session.wait_for(learners=options.learners, timeout=120)
        deadline = time.monotonic() + options.seconds
        for step, windows in enumerate(corpus.batches(), 1):
            loss, gradients = loss_and_gradients(model, windows)
            optimizer.update(model, gradients)
            mx.eval(loss, model.parameters(), optimizer.state)
            session.step(samples=len(windows), loss=loss)
            on_step(step, loss.item())
            if not session.progress.rounds:  # The time counts from the first commit.
                deadline = time.monotonic() + options.seconds
            elif time.monotonic() > deadline:
                break
    return before


if __name__ == "__main__":
    options, model = parse_options(__doc__), GPT()
    before = train(model, options)
    after = loss_of(model, Corpus(options.text).held_out()).item()
    print(f"held-out loss: {before:.3f} before, {after:.3f} after")

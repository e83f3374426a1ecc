"""A CNN with BatchNorm in MLX. It shares a run with train_torch.py, with no mapping."""

import digits
import mlx.core as mx
from mlx import nn, optimizers


def flatten(x):
    # Channels go first, as in torch, so that the next layer's columns mean the same in both.
    return x.transpose(0, 3, 1, 2).flatten(1)


def build():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm(8), nn.ReLU()),
        nn.Sequential(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.BatchNorm(16), nn.ReLU()),
        flatten,
        nn.Linear(16 * 4 * 4, 10),
    )


def loss_of(model, images, labels):
    return nn.losses.cross_entropy(model(images[..., None]), labels, reduction="mean")


def train(model, session, batches):
    optimizer = optimizers.AdamW(2e-3, bias_correction=True)
    loss_and_gradients = nn.value_and_grad(model, loss_of)
    for images, labels in batches:
        loss, gradients = loss_and_gradients(model, mx.array(images), mx.array(labels))
        optimizer.update(model, gradients)
        mx.eval(loss, model.parameters(), optimizer.state)
        session.step(samples=len(images), loss=loss)


def accuracy(model, images, labels):
    model.eval()
    return (model(mx.array(images)[..., None]).argmax(1) == mx.array(labels)).mean().item()


if __name__ == "__main__":
    digits.main(build(), train, accuracy)

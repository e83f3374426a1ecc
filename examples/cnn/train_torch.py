"""A CNN with BatchNorm in torch. It shares a run with train_mlx.py, with no mapping."""

import digits
import torch
from torch import nn


def build():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        nn.Sequential(nn.Conv2d(8, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    )


def train(model, session, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for images, labels in batches:
        logits = model(torch.from_numpy(images)[:, None])
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        session.step(samples=len(images), loss=loss)


def accuracy(model, images, labels):
    model.eval()
    return (model(torch.from_numpy(images)[:, None]).argmax(1).numpy() == labels).mean()


if __name__ == "__main__":
    torch.set_num_threads(1)
    digits.main(build(), train, accuracy)

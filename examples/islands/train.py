"""Several processes as one learner.

torchrun --nproc-per-node 2 examples/islands/train.py ./runs/islands --strategy fsdp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradientmail as gm
from gradientmail_torch import Island

BATCH = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mailbox", help="a folder, or a URL such as s3://bucket/run")
parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learners", type=int, default=1, help="wait for this many to join")
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
if options.strategy == "fsdp":
    fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def loss_of(inputs):
    return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))


held_out = torch.randn(256, 4, device=device)
algorithm = gm.Auto(sync_every=10)
with Island(model, mailbox=options.mailbox, algorithm=algorithm) as island:
    with torch.no_grad():
        before = loss_of(held_out).item()
    island.wait_for(learners=options.learners)
    for _ in range(options.steps):
        loss = loss_of(torch.randn(BATCH, 4, device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        island.step(samples=BATCH, loss=loss)

with torch.no_grad():
    after = loss_of(held_out).item()
if dist.get_rank() == 0:
    print(f"held-out loss: {before:.3f} before, {after:.3f} after. {island.progress}")
# A rank that exits straight after a collective can abort in gloo's worker thread.
dist.barrier()
dist.destroy_process_group()

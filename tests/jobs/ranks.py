"""One rank of an island: ranks.py SCENARIO FOLDER RANK SIZE. It checks itself, and prints JSON."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradientmail as gm
from gradientmail.errors import ConfigurationError, DivergedError
from gradientmail_torch import Island
from support.runs import committed_steps, records, wait_until


class Net(nn.Module):
    """With three ranks, ``first`` splits unevenly, and one rank holds nothing of ``last``."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 7), nn.Linear(7, 2)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def wrapped(strategy, model):
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.first, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def learn(model, session, steps=1, samples=1):
    for _ in range(steps):
        x = torch.randn(16, 4)
        loss = nn.functional.mse_loss(model(x), x[:, :2])
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        session.step(samples=samples, loss=loss)


def weights(model):
    state = getattr(model, "module", model).state_dict()
    return {k: getattr(v, "full_tensor", v.clone)().tolist() for k, v in state.items()}


def everywhere(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def join(model, mailbox, sync_every=6, quorum=None, **arguments):
    algorithm = gm.DiLoCo(sync_every=sync_every, fragments=2, quorum_size=quorum)
    return Island(model, mailbox=mailbox, algorithm=algorithm, learner_id="island", **arguments)


def stored(mailbox):
    gm.load(plain := Net(), mailbox)
    return weights(plain)


def alone(folder):
    """Several checks in one set of processes, which take long to start."""
    for check in (
        replicas,
        layouts,
        quiet_steps,
        signals,
        endings,
        master_weights,
        refusals,
        errors,
    ):
        check(folder, dist.get_rank(), dist.get_world_size())


def replicas(folder, rank, size):
    for strategy in ("ddp", "fsdp"):
        model, mailbox, steps = wrapped(strategy, Net()), folder / strategy, 0
        before = weights(model)
        with join(model, mailbox) as island:
            assert stored(mailbox) == weights(model) == before
            while island.progress.rounds < 6:
                learn(model, island, samples=rank + 1)
                steps += 1
                assert everywhere(weights(model)) == [weights(model)] * size
            local = weights(model)
            with island.committed(), torch.no_grad():
                assert weights(model) != local
                model(torch.ones(1, 4))
            assert weights(model) == local
            with torch.no_grad():
                model(torch.ones(1, 4))
        assert stored(mailbox) == weights(model) != before
        assert (island.progress.steps, island.progress.samples) == (
            steps,
            steps * sum(range(size + 1)),
        )


def layouts(folder, rank, size):
    def giant():
        """Its bf16 table spans both fragments, and it has a scalar integer buffer."""
        return nn.Sequential(nn.Embedding(2200, 1000), nn.BatchNorm1d(2)).bfloat16()

    model = fully_shard(giant(), mesh=dist.init_device_mesh("cpu", (size,)))
    with join(model, folder / "giant") as island:
        model[0].weight.detach().to_local().add_(rank + 1)
        model[1].num_batches_tracked += 7
        trained = model[0].weight.full_tensor()
        island.step()
    gm.load(plain := giant(), folder / "giant")
    assert torch.equal(plain[0].weight, trained)
    assert torch.equal(model[0].weight.full_tensor(), trained)
    assert plain[1].num_batches_tracked == model[1].num_batches_tracked == 7

    # A stored layout that turns the sharded axis.
    model, turned = wrapped("fsdp", Net()), {"transpose": {"*.weight": (1, 0)}}
    with join(model, folder / "turned", adapter_options=turned) as island:
        learn(model, island, steps=8)
    other = wrapped("fsdp", Net())
    join(other, folder / "turned", adapter_options=turned).close()
    assert weights(other) == weights(model)


def quiet_steps(folder, rank, size):
    with join(model := wrapped("ddp", Net()), folder / "quiet", sync_every=1000) as island:
        learn(model, island, steps=3)
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
            mock.patch.object(dist, "broadcast_object_list", side_effect=AssertionError),
        ):
            for _ in range(50):
                island.step()
        assert [call.kwargs["async_op"] for call in sums.call_args_list] == [True] * 50


def signals(folder, rank, size):
    model, handled = wrapped("fsdp", Net()), []
    signal.signal(signal.SIGTERM, lambda number, frame: handled.append(number))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit, match="143"), join(model, folder / "signal", 1000) as island:
        learn(model, island, steps=3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        learn(model, island, steps=50)
    assert committed_steps(records(folder / "signal"), "island") == 5
    assert stored(folder / "signal") == weights(model)
    assert handled == [signal.SIGTERM] * (rank == 1)

    # A signal after the last step still ends every rank, and the work is kept.
    for number, raised in ((signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)):
        with pytest.raises(raised), join(model, folder / number.name, 1000) as island:
            learn(model, island, steps=3)
            if rank == 1:
                signal.raise_signal(number)
        assert committed_steps(records(folder / number.name), "island") == 3

    # A second one does not wait for the ranks to agree, so nothing is published.
    with pytest.raises(KeyboardInterrupt), join(model, folder / "twice", 1000) as island:
        learn(model, island, steps=3)
        dist.barrier()
        signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signal.raise_signal(signal.SIGINT)
    assert committed_steps(records(folder / "twice"), "island") == 0
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def endings(folder, rank, size):
    for ending, committed in (("hurry", 3), ("abandon", 0)):
        island = join(model := wrapped("ddp", Net()), folder / ending, 1000)
        learn(model, island, steps=3)
        dist.barrier()
        getattr(island, ending)()
        assert committed_steps(records(folder / ending), "island") == committed


def master_weights(folder, rank, size):
    model, seen = wrapped("ddp", Net()), []

    def note():
        seen.append(weights(model))

    with join(model, folder / "master", on_weights_changed=note) as island:
        assert seen == [weights(model)]
        while len(seen) < 3:
            learn(model, island)
        assert seen[-1] == weights(model)
    assert everywhere(seen) == [seen] * size


def refusals(folder, rank, size):
    with pytest.raises(ConfigurationError, match="Island"):
        gm.Session(wrapped("fsdp", Net()), mailbox=folder / "refused")
    with pytest.raises(ConfigurationError, match="meta device"):
        join(Net().to("meta" if rank == 1 else "cpu"), folder / "refused")
    with pytest.raises(ConfigurationError, match="ranks 0 and 1"):
        join(nn.Linear(1, 1 + rank), folder / "refused")
    assert not list((folder / "refused").rglob("*.*"))


def errors(folder, rank, size):
    with pytest.raises(DivergedError), join(model := Net(), folder / "diverged") as island:
        model.last.bias.data.fill_(float("nan"))
        wait_until(lambda: False, meanwhile=island.step)

    # The failing rank stays alive, so only the island itself can free the others.
    for failing in (0, 1):
        expected = ZeroDivisionError if rank == failing else gm.GradientMailError
        with pytest.raises(expected), join(Net(), folder / f"failing{failing}") as island:
            for step in range(1000):
                island.step(samples=1 // (rank != failing or step < 4))
        dist.barrier()


def shared(folder):
    model = wrapped("fsdp", Net())
    with join(model, folder / "run", quorum=3) as island:
        island.wait_for(learners=3, timeout=200)
        while island.progress.rounds < 12:
            learn(model, island)
    print(json.dumps(weights(model)))


def lightning(folder):
    import lightning

    from gradientmail_torch.lightning import GradientMailCallback

    class Module(lightning.LightningModule, Net):
        def training_step(self, x):
            return nn.functional.mse_loss(Net.forward(self, x), x[:, :2])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    callback = GradientMailCallback(mailbox=folder / "run", algorithm=gm.DiLoCo(sync_every=4))
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=dist.get_world_size(),
        max_steps=9,
        callbacks=[callback],
        default_root_dir=folder,
    )
    trainer.fit(model := Module(), torch.utils.data.DataLoader(torch.randn(100, 4), batch_size=5))
    assert callback.session.progress.samples == 9 * 5 * dist.get_world_size()
    assert stored(folder / "run") == weights(model)


if __name__ == "__main__":
    scenario, folder, rank, size = sys.argv[1:]
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, TORCHELASTIC_RUN_ID="test")
    torch.manual_seed(int(rank))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=int(size))
    globals()[scenario](Path(folder))
    dist.destroy_process_group()

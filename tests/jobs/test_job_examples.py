"""Shared data, resuming and roles, as real processes."""

import collections
import math
import re

import pytest

import gradientmail as gm
from support.runs import committed_steps, records, wait_until


def shards(process):
    return [int(shard) for shard in re.findall(r"trained shard (\d+)\n", process.output)]


def test_three_nodes_train_every_unit_though_one_is_killed(start, tmp_path):
    command = ("examples/shared_data/train.py", tmp_path, "--learners", 3, "--epochs", 1)
    victim, *survivors = [start(*command, "--shards", 60) for _ in range(3)]
    wait_until(lambda: len(shards(victim)) >= 3, 120)
    victim.popen.kill()
    for survivor in survivors:
        assert float(survivor.finish().split()[-1]) < 0.01
    theirs = collections.Counter(shard for survivor in survivors for shard in shards(survivor))
    assert max(theirs.values()) == 1
    # What the survivors did not train, the victim must have committed to the log.
    log = records(tmp_path)
    totals = [
        committed_steps(log, name) for name in {p.learner for r in log for p in r.participants}
    ]
    committed = (sum(totals) - 10 * len(theirs)) // 10
    assert set(theirs) | set(shards(victim)[:committed]) == set(range(60))


def test_fixed_ranks_split_the_data(start, tmp_path):
    command = ("examples/shared_data/train.py", tmp_path, "--learners", 2, "--epochs", 1)
    nodes = [start(*command, "--shards", 12, "--ranks", 2) for _ in range(2)]
    for node in nodes:
        node.finish()
    assert sorted(map(shards, nodes)) == [[*range(0, 12, 2)], [*range(1, 12, 2)]]


@pytest.mark.slow
def test_a_killed_node_goes_on_with_its_schedule_and_the_committed_work(start, tmp_path):
    torch = pytest.importorskip("torch")
    mailbox = tmp_path / "run"
    command = ("examples/resume/train.py", mailbox, "--id", "a", "--budget", 2400)

    def reports(process):
        pattern = r"optimizer step (\d+), run step (\d+), rate ([\d.]+), held-out ([\d.]+)\n"
        return [tuple(map(float, found)) for found in re.findall(pattern, process.output)]

    pre_empted = start(*command)
    wait_until(lambda: len(reports(pre_empted)) > 1, 120)
    pre_empted.popen.terminate()
    pre_empted.popen.wait(60)
    flushed = records(mailbox)[-1].steps

    killed = start(*command)
    wait_until(lambda: any(steps > flushed + 200 for _, steps, *_ in reports(killed)), 120)
    killed.popen.kill()
    killed.finish(-9)
    saved = reports(killed)[0][0]
    # The signal may come between the optimizer's step and the session's.
    assert saved in (flushed, flushed + 1)
    head = records(mailbox)[-1].round
    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))

    def loss_at(round):
        gm.load(model, mailbox, round=round)
        return (model(x) - x.sin().sum(1, keepdim=True)).square().mean().item()

    last = start(*command)
    last.finish()
    optimizer_steps, steps, rate, held_out = reports(last)[0]
    assert optimizer_steps >= saved > 0
    # While it joins, it may commit the two deltas that the killed process left in the mailbox.
    log, rounds = records(mailbox), range(head, head + 3)
    assert steps in [max(record.steps for record in log[: round + 1]) for round in rounds]
    assert flushed + 200 < steps < 2400
    assert rate == pytest.approx(0.01 * (1 + math.cos(math.pi * steps / 2400)) / 2, rel=0.02)
    assert held_out in [pytest.approx(loss_at(round), abs=1e-5) for round in rounds]
    assert held_out < reports(pre_empted)[0][3] / 2
    assert max(record.steps for record in records(mailbox)) >= 2400


def test_a_server_closes_rounds_until_it_stops_and_the_weak_node_closes_none(start, tmp_path):
    output = start("examples/roles/run.py", tmp_path).finish()
    assert set(re.findall(r"(\w+) closed", output)) == {"server", "workstation"}
    log = records(tmp_path)
    assert log[-1].closer == "workstation"
    assert committed_steps(log, "laptop") > 0

"""A live run is copied folder by folder, as cp and rsync do, or an output is aimed at a run."""

import asyncio
import logging
import random

import pytest

from gradientmail import inspection
from gradientmail.errors import ConfigurationError
from gradientmail.mailbox.memory import MemoryMailbox
from gradientmail.testing.simulation.loop import SimulatedLoop
from support.runs import contents, records
from support.worlds import World

FOLDERS = ["manifest.json", "board", "deltas", "keyframes", "learners", "log", "open", "updates"]


async def copy_while_training(order, pause, restart_before=None):
    world, copy = World(), MemoryMailbox()
    world.start("a"), world.start("b")
    await asyncio.sleep(8)
    for folder in order:
        if folder == restart_before:
            world.lives[0].kill()
            world.start("a")
            await asyncio.sleep(4)
        for entry in await world.store.list():
            if entry.key.partition("/")[0] == folder:
                await copy.put(entry.key, await world.store.get(entry.key))
        await asyncio.sleep(pause)
    return copy


async def resume(copy):
    life = World(store=copy).start("a")
    await asyncio.sleep(25)
    life.leaving = True
    await life.task
    return life


def resumes_if_it_verifies(copy):
    """False if it does not verify."""
    if inspection.verify(copy).problems:
        return False
    before = len(records(copy))
    life = SimulatedLoop(0).run(resume(copy))
    ours = [p for r in records(copy)[before:] for p in r.participants if r.fragment == 0]

    assert (life.error, life.closed) == (None, True)
    assert life.steps == sum(
        p.steps for p in ours if (p.learner, p.incarnation) == ("a", life.incarnation)
    )
    assert inspection.verify(copy).problems == ()
    return True


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "gradientmail")


def test_a_copy_whose_leases_markers_and_deltas_are_newer_than_its_log_resumes():
    order = ["log", *(folder for folder in FOLDERS if folder != "log")]
    order.remove("keyframes")
    copy = SimulatedLoop(0).run(copy_while_training(["keyframes", *order], pause=3))

    assert resumes_if_it_verifies(copy)


def test_a_copy_that_lacks_the_claim_of_a_recent_process_does_not_verify():
    order = ["learners", *(folder for folder in FOLDERS if folder != "learners")]
    copy = SimulatedLoop(0).run(copy_while_training(order, pause=0, restart_before="board"))

    assert [one.name for one in inspection.verify(copy).problems] == [
        "learners/a/000000000002.json"
    ]


def test_whatever_the_order_of_copying_what_verifies_resumes():
    verified = []
    for seed in range(6):
        chance = random.Random(seed)
        order = chance.sample(FOLDERS, len(FOLDERS))
        copying = copy_while_training(
            order, chance.choice([0.4, 2]), chance.choice([*order, *[None] * 16])
        )
        verified.append(resumes_if_it_verifies(SimulatedLoop(seed).run(copying)))

    assert any(verified) and not all(verified)


@pytest.mark.parametrize(
    "write",
    [
        lambda run: inspection.export(run, run / "manifest.json"),
        lambda run: inspection.export(run, next(run.glob("keyframes/*/*"))),
        lambda run: inspection.export(run, run / "updates" / ".." / "log" / "000000009999.json"),
        lambda run: inspection.export(run, run / "orders", folder=True),
        lambda run: inspection.export(run, run.with_name("link") / "manifest.json"),
        lambda run: inspection.report(run, run / "log" / "000000000001.json"),
    ],
)
def test_an_output_among_a_runs_own_objects_is_refused(whole, write):
    whole.with_name("link").symlink_to(whole)
    before = contents(whole)
    with pytest.raises(ConfigurationError, match="outside the run"):
        write(whole)

    assert contents(whole) == before


def test_an_export_beside_a_runs_objects_harms_nothing(whole):
    inspection.export(whole, whole / "model.safetensors")

    assert inspection.verify(whole).problems == ()

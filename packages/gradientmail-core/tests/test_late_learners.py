"""Work that comes late, or never: the real runtime under the simulator's clock."""

import asyncio

import pytest

from gradientmail.testing.simulation import bowl
from support.worlds import World, simulated

pytestmark = pytest.mark.simulation

CYCLE = 2.0


def delay_deltas(life, seconds):
    put = life.link.put

    async def slowly(key, data):
        await asyncio.sleep(seconds * key.startswith("deltas/"))
        await put(key, data)

    life.link.put = slowly


async def steps(life, count):
    """Let a learner take so many steps, and then hang."""
    life.hung = False
    while life.steps < count:
        await asyncio.sleep(0.01)
    life.hung = True


async def joined(world, name):
    life = world.start(name)
    life.hung = True
    while life.node is None:
        await asyncio.sleep(0.01)
    return life


async def leave(life):
    life.leaving = True
    await life.task
    assert life.closed


def committed(life, learner=None):
    """How far a learner's own coordinate has come, in each fragment of ``life``'s model."""
    return [array[(learner or life).number] - 0.5 for array in life.arrays.values()]


@pytest.mark.parametrize(
    "uploads", [(0, 0.9), (0, 1.9), (0, 0.9, 0.9, 1.9), (0.9, 0.9), (0, 0.4, 1.4, 2.6, 5)], ids=str
)
@simulated
async def test_late_learners_converge_and_each_of_them_counts(uploads):
    world = World(bowls=True)
    for number, cycles in enumerate(uploads):
        delay_deltas(world.start(f"n{number}"), cycles * CYCLE)
    await asyncio.sleep(80 * CYCLE)
    await world.finish()

    for life in world.lives:
        assert all(bowl.error(weights) < 0.03 for weights in life.bowls.values())
        assert min(committed(life)) > 0


@simulated
async def test_a_late_majority_does_not_set_the_pace():
    world = World()
    world.start("near")
    for name in "abc":
        delay_deltas(world.start(name), 0.9 * CYCLE)
    await asyncio.sleep(50 * CYCLE)

    delays = [record.seconds for record in world.store.log[20:]]
    assert max(delays) < CYCLE / 2
    await world.finish()


@pytest.mark.parametrize("suspended", [False, True])
@simulated
async def test_a_sleeper_that_closes_leaves_a_finished_model_as_it_is(suspended):
    world = World(bowls=True, fragments=1, sync_every=50)
    sleeper = await joined(world, "sleeper")
    await steps(sleeper, 45)
    if suspended:
        sleeper.process.freeze()
    worker = world.start("worker")
    await asyncio.sleep(150)
    await leave(worker)
    sleeper.process.thaw()
    await world.finish()

    assert world.store.log[-1].participants[0].age > 20
    assert bowl.error(sleeper.bowls["bowl0000"] - worker.bowls["bowl0000"]) < 0.01


@simulated
async def test_last_deltas_that_land_in_separate_rounds_average():
    world = World(fragments=1)
    first, second = await joined(world, "first"), await joined(world, "second")
    delay_deltas(second, 5.0)
    await asyncio.gather(steps(first, 20), steps(second, 20))
    await asyncio.sleep(3)
    assert [entry.learner for entry in world.store.log[0].participants] == ["first"]
    await leave(first)
    await leave(second)

    assert committed(second, first) + committed(second) == pytest.approx([10, 10], abs=0.51)


@pytest.mark.parametrize("peers", ["never step", "crash before a step", "crash after a step"])
@simulated
async def test_peers_without_work_to_come_take_no_share_of_a_leavers(peers):
    world = World(fragments=1, sync_every=50)
    for name in "abc":
        peer = await joined(world, name)
        if peers == "crash after a step":
            await steps(peer, 1)
            await asyncio.sleep(1)
        if peers != "never step":
            peer.kill()
    worker = await joined(world, "worker")
    await steps(worker, 4)
    await leave(worker)

    assert committed(worker) == [4]


@simulated
async def test_a_punctual_fleet_is_never_discounted_however_slow_a_device_is():
    world = World()
    for name, step in (("a", 0.1), ("b", 0.1), ("c", 0.3)):
        world.start(name, step)
    await asyncio.sleep(30 * CYCLE)

    for record in world.store.log[4:]:
        assert (record.update.pull, record.update.step.momentum) == (1, 0.5)
        assert [(e.weight, e.age) for e in record.participants] == [
            (e.tokens, 0) for e in record.participants
        ]
    await world.finish()


@simulated
async def test_visitors_that_take_one_step_do_not_make_long_work_stale():
    world = World(fragments=1, sync_every=1000)
    worker = await joined(world, "worker")
    await steps(worker, 400)
    for name in "ab":
        await steps(visitor := await joined(world, name), 1)
        await leave(visitor)
    await leave(worker)

    assert committed(worker) == pytest.approx([400], rel=0.02)


@simulated
async def test_a_lone_learner_loses_nothing_to_an_empty_round_before_its_delta():
    world = World(fragments=1, outer_momentum=0.0)
    worker = await joined(world, "worker")
    delay_deltas(worker, 100)
    await steps(worker, 25)
    await asyncio.sleep(110)
    await leave(worker)

    assert not world.store.log[0].participants
    assert committed(worker) == [25]


@simulated
async def test_after_a_discounted_delta_the_next_holds_steps_on_the_committed_model():
    world = World(fragments=1)
    sleeper = await joined(world, "sleeper")
    await steps(sleeper, 18)
    worker = world.start("worker")
    await asyncio.sleep(10 * CYCLE)
    await leave(worker)
    await asyncio.sleep(10 * CYCLE)
    first = len(world.store.log)
    # By the time that one delta is committed, the next is overdue.
    delay_deltas(sleeper, 2.5 * CYCLE)
    sleeper.hung = False
    # The model gives up the discounted work when it takes the commit.
    while committed(sleeper)[0] > sleeper.steps - 1:
        await asyncio.sleep(0.01)
    at_commit = sleeper.steps
    await asyncio.sleep(5 * CYCLE)
    await world.finish()

    (discounted,), (following,) = (r.participants for r in world.store.log[first : first + 2])
    assert discounted.age > 1
    assert not discounted.late
    assert following.taken - at_commit >= 5

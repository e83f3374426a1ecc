"""Runs of real sessions over a folder, driven from the test's own thread."""

import contextlib
import time

import pytest

import gradientmail as gm
from gradientmail.events import RoundCommitted


class Run:
    def __init__(self, folder):
        self.folder = folder
        self.events = []

    def join(self, model, learner_id="solo", **settings):
        return gm.Session(
            model,
            algorithm=gm.DiLoCo(**{"sync_every": 4, "fragments": 2, **settings}),
            mailbox=self.folder,
            learner_id=learner_id,
            poll_interval=0.01,
            on_event=self.events.append,
        )

    def train(self, *learners, rounds=4, steps=60):
        """Step each (model, step) in turn, ``steps`` times and until ``rounds`` merged them all.

        The last to leave holds the result, and the others then load it.
        """
        with contextlib.ExitStack() as stack:
            sessions = [
                stack.enter_context(self.join(model, f"node{index}", quorum_size=len(learners)))
                for index, (model, _) in enumerate(learners)
            ]
            for session in sessions:
                session.wait_for(learners=len(learners), timeout=30)
            deadline = time.monotonic() + 120
            while steps > 0 or len(self.rounds_of(len(learners))) < rounds:
                steps -= 1
                assert time.monotonic() < deadline, self.events
                for session, (_, step) in zip(sessions, learners, strict=True):
                    session.step(samples=1, loss=step())
        for model, _ in learners[1:]:
            gm.load(model, self.folder)

    def rounds_of(self, learners):
        commits = [event for event in self.events if isinstance(event, RoundCommitted)]
        return {commit.round for commit in commits if len(commit.participants) == learners}

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def torch_step():
    """Makes a function that takes one Adam step on ``loss(model)``."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def make(model, loss, lr=0.01):
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)

        def step():
            optimizer.zero_grad()
            value = loss(model)
            value.backward()
            optimizer.step()
            return value

        return step

    return make


@pytest.fixture
def mlx_step():
    """The same for MLX, on the CPU, whose products are close to torch's."""
    mx = pytest.importorskip("mlx.core")
    from mlx import nn, optimizers

    mx.random.seed(0)

    def make(model, loss, lr=0.01):
        optimizer = optimizers.Adam(lr, bias_correction=True)

        def step():
            value, gradients = nn.value_and_grad(model, loss)(model)
            optimizer.update(model, gradients)
            mx.eval(value, model.parameters(), optimizer.state)
            return value

        return step

    with mx.stream(mx.cpu):
        yield make

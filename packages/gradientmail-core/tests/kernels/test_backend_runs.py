import numpy as np
import pytest

import gradientmail as gm
from gradientmail.mailbox.memory import MemoryMailbox
from support.runs import POLL, as_bytes, in_parallel, loaded, records


@pytest.mark.parametrize("codec", ["fp32", "int4", "topk"])
@pytest.mark.parametrize("name", ["torch", "mlx"])
def test_a_node_on_another_backend_shares_a_history_with_numpy(name, codec):
    pytest.importorskip(name)
    mailbox, events = MemoryMailbox(), []
    algorithm = gm.DiLoCo(sync_every=2, fragments=1, overlap_steps=0, codec=codec, merge="rda")
    models = {backend: {"w": np.zeros(70_001, np.float32)} for backend in ("numpy", name)}
    sessions = {
        backend: gm.Session(
            model, mailbox=mailbox, algorithm=algorithm, backend=backend, learner_id=backend,
            poll_interval=POLL, on_event=events.append,
        )
        for backend, model in models.items()
    }  # fmt: skip

    def train(backend):
        random = np.random.default_rng(len(backend))
        with sessions[backend] as session:
            for _ in range(12):
                models[backend]["w"] += random.standard_normal(70_001, np.float32)
                session.step()

    in_parallel(*(lambda backend=backend: train(backend) for backend in models))

    assert {record.closer for record in records(mailbox)} == set(models)
    assert (
        as_bytes(models[name])
        == as_bytes(models["numpy"])
        == as_bytes(loaded(mailbox, models[name]))
    )
    assert not any(isinstance(event, gm.events.DamageFound) for event in events)

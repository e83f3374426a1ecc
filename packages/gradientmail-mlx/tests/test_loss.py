import mlx.core as mx
import mlx.nn as nn

from gradientmail.mailbox.memory import MemoryMailbox
from support.runs import join, records


def test_a_loss_that_is_still_lazy_reaches_the_record():
    with join(
        nn.Linear(2, 2), mailbox := MemoryMailbox(), sync_every=1, overlap_steps=0
    ) as session:
        session.step(loss=mx.mean(mx.arange(4) * 2.0))

    assert records(mailbox)[0].participants[0].loss == 3

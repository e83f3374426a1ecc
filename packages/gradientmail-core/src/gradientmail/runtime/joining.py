"""From a setup to a running node."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gradientmail.algorithms import DiLoCo
from gradientmail.events import RunStarted
from gradientmail.preflight import record, storage
from gradientmail.protocol.patience import PatientMailbox
from gradientmail.protocol.replica import Replica
from gradientmail.protocol.run import Run, no_run
from gradientmail.runtime import admission, vetting
from gradientmail.runtime.context import Context, Setup
from gradientmail.runtime.model import Model
from gradientmail.runtime.node import Node

T = TypeVar("T")


class Host(ABC):
    """The event loop that a node lives on, as seen from the training thread.

    The trainer's waits are coroutines that await only ``call``. A real host blocks the thread
    there, and a simulated one suspends, so both run the same code.
    """

    @abstractmethod
    def post(self, callback: Callable[[], object]) -> None:
        """Run ``callback`` on the loop, soon."""

    @abstractmethod
    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run ``work`` on the loop, and give its result."""


async def join(host: Host, setup: Setup, model: Model | None) -> Node:
    """Join the run, or found it. Without a model, the node only closes rounds.

    Nothing is written until this node's model and settings have passed their checks.
    """
    mailbox = PatientMailbox(setup.mailbox, setup.clock, setup.options.connect_timeout, setup.emit)
    manifest = await host.call(admission.inspect(mailbox))
    founding: list[Replica] = []
    if manifest is not None:
        await _check(host, setup, model, Run(mailbox, manifest))
        await host.call(admission.probe(mailbox))
    elif model is None or setup.options.join_only:
        raise await host.call(no_run(mailbox))
    else:
        draft, founding = admission.draft_run(setup, setup.algorithm or DiLoCo(), model)
        reference = record(model.adapter, setup.preflight) if setup.preflight else None
        await host.call(admission.probe(mailbox))
        manifest = await host.call(admission.found(mailbox, draft, founding, reference))
        if manifest.run == draft.run:
            size = sum(replica.layout.size for replica in founding)
            setup.emit(RunStarted(mailbox.url, size, len(founding)))
        else:
            founding = []
            await _check(host, setup, model, Run(mailbox, manifest))
    return await host.call(_start(setup, Run(mailbox, manifest), model, founding))


async def _check(host: Host, setup: Setup, model: Model | None, run: Run) -> None:
    if model is not None:
        model.check(run.manifest, run.mailbox.url)
    admission.check_settings(setup, run.manifest)
    if model is not None:
        vetting.require_agreement(setup.preflight, run)
        if setup.preflight is not None:
            reference = await host.call(storage.download(run))
            vetting.vet(model, setup.preflight, reference, run.mailbox.url)


async def _start(setup: Setup, run: Run, model: Model | None, founding: list[Replica]) -> Node:
    framework = model.adapter.framework if model else "none"
    incarnation = await admission.claim(run, setup.learner, framework)
    node = Node(Context(setup, run, incarnation, model.specs if model else None), framework)
    try:
        await node.start(founding)
    except BaseException:
        await node.stop()
        raise
    return node

"""The plugin that supplies what comes with core."""

import functools
from collections.abc import Mapping

from gradientmail.adapters import Adapter, NumpyAdapter
from gradientmail.backends import NumpyBackend
from gradientmail.mailbox.memory import MemoryMailbox
from gradientmail.plugins import Factories, hookimpl


def _adapt_dict(model: object) -> Adapter | None:
    return NumpyAdapter(model) if isinstance(model, Mapping) else None


@functools.cache
def _named_memory(name: str) -> MemoryMailbox:
    return MemoryMailbox(name)


@hookimpl
def gradientmail_adapters() -> Factories:
    return {"numpy": _adapt_dict}


@hookimpl
def gradientmail_mailboxes() -> Factories:
    from gradientmail.mailbox.folder import FolderMailbox

    return {
        "file": FolderMailbox.from_url,
        "memory": lambda url: _named_memory(url.removeprefix("memory://").strip("/")),
    }


@hookimpl
def gradientmail_backends() -> Factories:
    return {"numpy": NumpyBackend}

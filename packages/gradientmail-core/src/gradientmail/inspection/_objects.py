"""Telling a run's own objects from whatever else lies in its mailbox."""

import asyncio
import re
from collections.abc import Sequence
from typing import Literal, TypeAlias

from gradientmail.errors import MailboxUnavailableError
from gradientmail.mailbox import Entry, Mailbox
from gradientmail.protocol import keys
from gradientmail.protocol.run import Run

Kind: TypeAlias = Literal[
    "manifest",
    "preflight",
    "record",
    "keyframe",
    "update",
    "delta",
    "marker",
    "lease",
    "claim",
    "sign",
]

_ATTEMPTS = 5
_LISTING_SECONDS = 1800


def stem_of(key: str) -> str:
    """The payload that ``key`` is a part of. Any other key is its own stem."""
    return re.sub(r"\.[0-9]+\.safetensors\Z", "", key)


def kind_of(run: Run, key: str) -> Kind | None:
    """What the run keeps at ``key``, or None if it would never write there. A sign is empty."""
    if key == keys.MANIFEST:
        return "manifest"
    if stem_of(key) in (keys.preflight(run.manifest.run), keys.preflight_arrays(run.manifest.run)):
        return "preflight"
    if delta := keys.DeltaKey.parse(key):
        return "delta" if delta.fragment < run.fragments else None
    if keys.LeaseKey.parse(key):
        return "lease"
    if keys.RequestKey.parse(key) or keys.parse_pin(key):
        return "sign"
    if (number := keys.ordinal(key)) is None:
        return None
    stem, fragment = stem_of(key), number % run.fragments
    if stem != key:
        if frame := keys.parse_keyframe(keys.part(stem, 0)):
            return "keyframe" if frame[0] < run.fragments else None
        return "update" if keys.is_update(stem, fragment, number) else None
    exact: dict[str, Kind] = {
        keys.record(number): "record",
        keys.marker(fragment, number): "marker",
        keys.incarnation(keys.unescape(key.split("/")[:2][-1]), number): "claim",
        keys.trim(number): "sign",
    }
    return exact.get(key)


async def list_all(store: Mailbox, prefix: str = "") -> Sequence[Entry]:
    """A listing that may run to hundreds of pages, which no node's deadline allows for."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                return await store.list(prefix)
        except MailboxUnavailableError:
            if not attempts_left:
                raise
            await asyncio.sleep(0.5)
        except TimeoutError:
            break
    raise MailboxUnavailableError(
        f"Listing {store.url} took more than {_LISTING_SECONDS} s. Try from a faster link."
    )

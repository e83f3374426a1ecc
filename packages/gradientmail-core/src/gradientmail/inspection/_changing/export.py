"""Writing a run's model to a safetensors file, one fragment at a time."""

import asyncio
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from gradientmail.inspection._auditing.receipt import (
    RECEIPT,
    SEAL,
    TENSORS,
    Fingerprint,
    Receipt,
    issue,
    mapping_hash,
)
from gradientmail.inspection._work import FilePath, Meter, OnProgress, at_round, replacing
from gradientmail.learner.background import run_blocking
from gradientmail.loading import open_run
from gradientmail.mailbox import Location
from gradientmail.protocol.checkpoints import replica_at
from gradientmail.protocol.manifest import Manifest
from gradientmail.protocol.replica import Replica
from gradientmail.protocol.run import Run
from gradientmail.protocol.sealing import Slot, raw_bytes
from gradientmail.serialization import DTYPES

_BLANK = "0" * 64


@dataclass(frozen=True, kw_only=True)
class Export:
    """A file that was written.

    Attributes:
        size: Its bytes.
        tensors: The names in it. A tied tensor is there under each of its names.
        frozen: The tensors that it lacks, because the run never stored them.
    """

    path: str
    size: int
    tensors: int
    frozen: int
    receipt: Receipt


def export(
    mailbox: Location,
    path: FilePath,
    *,
    round: int | str | None = None,
    on_progress: OnProgress = None,
) -> Export:
    """Write the trained tensors and the buffers, in the founder's dtypes, with a receipt.

    The file appears whole or not at all. ``round`` is a number or a checkpoint's name, and the
    newest by default.
    """
    run, target = run_blocking(open_run(mailbox)), Path(path).expanduser()
    slots = _slots(run.manifest)
    with replacing(target) as file:
        writing = at_round(run, round, lambda at: _write(run, at, slots, file, on_progress))
        receipt = run_blocking(writing)
    return Export(
        path=str(target),
        size=target.stat().st_size,
        tensors=len(slots),
        frozen=sum(spec.role == "frozen" for spec in run.manifest.tensors),
        receipt=receipt,
    )


def _slots(manifest: Manifest) -> dict[str, Slot]:
    """Where each name's bytes go. The widest dtypes come first, which aligns every tensor."""
    slots, offset = {}, 0
    for spec in sorted(manifest.tensors, key=lambda spec: -DTYPES[spec.dtype].itemsize):
        for name in (spec.name, *spec.aliases) if spec.role != "frozen" else ():
            end = offset + spec.size * DTYPES[spec.dtype].itemsize
            slots[name], offset = Slot(spec.dtype, spec.shape, (offset, end)), end
    return slots


async def _write(
    run: Run, round: int, slots: Mapping[str, Slot], file: BinaryIO, on_progress: OnProgress
) -> Receipt:
    # The header holds hashes of what follows it, so it is written last. Its length is known.
    receipt = await issue(run, round, _BLANK)
    start = len(_header(slots, receipt, dict.fromkeys(slots, _BLANK)))
    fingerprint, meter = Fingerprint(run), Meter(on_progress, "Exporting", run.fragments)

    def store(replica: Replica) -> None:
        for name, array in fingerprint.tensors(replica):
            file.seek(start + slots[name].data_offsets[0])
            file.write(raw_bytes(array))

    for fragment in range(run.fragments):
        await asyncio.to_thread(store, await replica_at(run, fragment, round))
        meter.advance()
    receipt = dataclasses.replace(receipt, model=mapping_hash(fingerprint.hashes))
    file.seek(0)
    file.write(_header(slots, receipt, fingerprint.hashes))
    return receipt


def _header(slots: Mapping[str, Slot], receipt: Receipt, hashes: Mapping[str, str]) -> bytes:
    metadata = {
        # Transformers refuses a file that names no format.
        "format": "pt",
        RECEIPT: msgspec.json.encode(receipt).decode(),
        TENSORS: msgspec.json.encode(hashes, order="sorted").decode(),
    }
    metadata[SEAL] = mapping_hash(metadata)
    text = msgspec.json.encode({"__metadata__": metadata, **slots})
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text

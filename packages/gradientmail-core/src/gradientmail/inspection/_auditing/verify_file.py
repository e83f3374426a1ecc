"""Checking an exported file against its receipt, and the receipt against the run."""

import asyncio
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gradientmail.errors import ConfigurationError, CorruptObjectError, RunNotFoundError
from gradientmail.inspection._auditing.audit import Audit, Problem
from gradientmail.inspection._auditing.receipt import (
    RECEIPT,
    SEAL,
    TENSORS,
    Fingerprint,
    Receipt,
    issue,
    mapping_hash,
    tensor_hash,
)
from gradientmail.inspection._work import FilePath, Meter, OnProgress
from gradientmail.learner.background import run_blocking
from gradientmail.loading import open_run
from gradientmail.mailbox import Location
from gradientmail.protocol import keys
from gradientmail.protocol.checkpoints import replica_at
from gradientmail.protocol.sealing import Slot, fills, header_end, parse, read_header

_LONGEST_HEADER = 100_000_000
_CHUNK = 1 << 22


class _UnreadableError(Exception):
    pass


def verify_file(
    path: FilePath, *, against: Location | None = None, on_progress: OnProgress = None
) -> Audit:
    """Check every tensor of an export against the receipt in it.

    That finds damage, but whoever changes a file can write it a new receipt. ``against`` names
    the run, and checks that the receipt is really that run's.
    """
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            audit = _check(file, on_progress)
    except _UnreadableError as error:
        return Audit(problems=(Problem(str(path), str(error)),))
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if against is None or audit.receipt is None:
        return audit
    problems, notes = run_blocking(_compare(audit.receipt, against, on_progress))
    receipt = None if problems else audit.receipt
    return dataclasses.replace(audit, problems=tuple(problems), notes=tuple(notes), receipt=receipt)


def _check(file: BinaryIO, on_progress: OnProgress) -> Audit:
    slots, receipt, expected = _header(file)
    start, size = file.tell(), os.fstat(file.fileno()).st_size
    if not fills(slots.values(), size - start):
        raise _UnreadableError("is cut short, or its tensors do not fill it")
    meter = Meter(on_progress, "Hashing", size - start)

    def chunks(begin: int, end: int) -> Iterator[bytes]:
        file.seek(start + begin)
        for offset in range(begin, end, _CHUNK):
            yield (chunk := file.read(min(_CHUNK, end - offset)))
            meter.advance(len(chunk))

    problems = [Problem(name, "is missing") for name in expected.keys() - slots.keys()]
    for name, slot in slots.items():
        if name not in expected:
            problems.append(Problem(name, "is not in the receipt"))
        elif tensor_hash(slot.dtype, slot.shape, chunks(*slot.data_offsets)) != expected[name]:
            problems.append(Problem(name, "does not match its hash in the receipt"))
    return Audit(
        problems=tuple(sorted(problems)),
        receipt=None if problems else receipt,
        objects=len(slots),
        size=size,
    )


def _header(file: BinaryIO) -> tuple[dict[str, Slot], Receipt, dict[str, str]]:
    length = header_end(file.read(8)) - 8
    try:
        text = file.read(length) if length <= _LONGEST_HEADER else b""
        metadata, slots = read_header(file.name, text)
        if not metadata.keys() & {RECEIPT, TENSORS, SEAL}:
            raise _UnreadableError("has no receipt: `gradientmail export` did not write it")
        if metadata.pop(SEAL, None) != mapping_hash(metadata):
            raise _UnreadableError("has a receipt that was altered")
        receipt = parse(file.name, metadata.get(RECEIPT, ""), Receipt)
        expected = parse(file.name, metadata.get(TENSORS, ""), dict[str, str])
    except CorruptObjectError:
        raise _UnreadableError("is not a safetensors file, or its header is damaged") from None
    if mapping_hash(expected) != receipt.model:
        raise _UnreadableError("has a receipt for other tensors")
    return slots, receipt, expected


async def _compare(
    receipt: Receipt, location: Location, on_progress: OnProgress
) -> tuple[list[Problem], list[str]]:
    run, round = await open_run(location), receipt.round
    if (await issue(run, -1, "")).manifest != receipt.manifest:
        return [Problem(keys.MANIFEST, "is not that of the run in the receipt")], []
    if round >= 0 and not await run.decided(round):
        return [Problem(keys.record(round), "is missing")], []
    if await issue(run, round, receipt.model) != receipt:
        return [Problem(keys.record(round), "is not the record in the receipt")], []
    fingerprint, meter = Fingerprint(run), Meter(on_progress, "Rebuilding", run.fragments)
    try:
        for fragment in range(run.fragments):
            await asyncio.to_thread(fingerprint.add, await replica_at(run, fragment, round))
            meter.advance()
    except RunNotFoundError:
        return [], [
            f"Round {round} has been swept: the receipt's manifest and record are the run's, but"
            " the model could not be compared."
        ]
    if mapping_hash(fingerprint.hashes) != receipt.model:
        return [Problem(f"round {round}", "has another model than the receipt")], []
    return [], []

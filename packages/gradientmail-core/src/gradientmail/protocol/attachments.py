"""The small files that a run carries, such as a tokenizer. Nodes never interpret them.

Each is a safetensors part with one array of bytes. The keys hold the run's id, so a fork can write
them before its manifest without reaching into a run that wins the location.
"""

import re

import numpy as np

from gradientmail.errors import CorruptObjectError
from gradientmail.limits import MAX_FILE_BYTES, MAX_NOTE_BYTES
from gradientmail.protocol import keys
from gradientmail.protocol.run import Run
from gradientmail.protocol.sealing import Part, pack, unpack

# An exported folder's list of its own files.
CONTENTS = "gradientmail.json"

_SUFFIX = ".safetensors"
_LIMIT = MAX_FILE_BYTES + MAX_NOTE_BYTES
_LONGEST_ESCAPED = 160
_SEGMENT = re.compile(r"\w([\w.-]*[\w-])?", re.ASCII)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_WEIGHTS = (".safetensors", ".index.json", ".gguf")
_CODE = (".bin", ".ckpt", ".joblib", ".pickle", ".pkl", ".pt", ".pth", ".py", ".pyc")


def flaw_in(name: str) -> str | None:
    """Why no file may have this name. One without a flaw stays inside any folder, anywhere."""
    segments = name.split("/")
    if not all(_SEGMENT.fullmatch(segment) for segment in segments):
        return "is not a relative path of letters, digits, '_', and inner '-' and '.'"
    if len(keys.escape(name)) > _LONGEST_ESCAPED:
        return "has too long a name"
    if any(_WINDOWS_DEVICE.fullmatch(segment) for segment in segments):
        return "is the name of a device on Windows"
    if segments[0].lower() == CONTENTS or segments[0].lower().endswith(_WEIGHTS):
        return "would stand in for the weights or the receipt that an export writes"
    if name.lower().endswith(_CODE):
        return "is code or a pickle, while a run holds only data"
    return None


def name_in(run: Run, key: str) -> str | None:
    """The file that ``key`` holds, if it holds one."""
    if not key.startswith(_prefix(run)):
        return None
    name = keys.unescape(key.removeprefix(_prefix(run)).removesuffix(_SUFFIX))
    return name if _key(run, name) == key and not flaw_in(name) else None


async def listing(run: Run) -> dict[str, int]:
    """The files' names in order, each with the size of its object."""
    entries = await run.mailbox.list(_prefix(run))
    found = {name: entry.size for entry in entries if (name := name_in(run, entry.key))}
    return dict(sorted(found.items()))


async def read(run: Run, name: str, expected: int = 0) -> bytes | None:
    """A file's bytes, checked, or None if the run has no such file."""
    key = _key(run, name)
    if (data := await run.mailbox.get(key, _LIMIT, min(expected, _LIMIT))) is None:
        return None
    arrays = unpack(key, data).arrays
    if list(arrays) != ["bytes"]:
        raise CorruptObjectError(key, "does not hold a file")
    return arrays["bytes"].tobytes()


async def write(run: Run, name: str, content: bytes, replace: bool) -> bool:
    """Store a file. Returns whether the name now holds these bytes."""
    key = _key(run, name)
    data = bytes(pack(key, Part({"bytes": np.frombuffer(content, np.uint8)})))
    if not replace:
        return bytes(await run.mailbox.decide(key, data, _LIMIT)) == data
    await run.mailbox.put(key, data)
    return True


async def delete(run: Run, names: list[str]) -> None:
    """Remove these files."""
    await run.mailbox.delete([_key(run, name) for name in names])


def _prefix(run: Run) -> str:
    return f"files/{run.manifest.run}/"


def _key(run: Run, name: str) -> str:
    return f"{_prefix(run)}{keys.escape(name)}{_SUFFIX}"

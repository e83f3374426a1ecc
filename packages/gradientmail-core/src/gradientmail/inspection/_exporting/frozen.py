"""Finding a run's frozen tensors in the checkpoint that its learners started from.

They are found by their fingerprints. Names are no guide, as libraries change them on loading.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash
from numpy.typing import NDArray

from gradientmail.adapters.forms import Source
from gradientmail.display import counted
from gradientmail.errors import ConfigurationError, MismatchError
from gradientmail.protocol.manifest import Manifest
from gradientmail.protocol.sealing import raw_bytes
from gradientmail.serialization import DTYPES


def find(
    manifest: Manifest, sources: Collection[Source], base: Path
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each frozen tensor among ``sources`` as the founder had it, one at a time, by stored name."""
    specs = manifest.schema.by_name()
    missing = {source.stored: source for source in sources if specs[source.stored].role == "frozen"}
    for array in _arrays(base):
        # Many frozen tensors share a shape, and one hash of the array serves them all.
        hashes: dict[object, str] = {}
        for name, source in list(missing.items()):
            spec = specs[name]
            if source.saved_shape(spec.shape) != array.shape:
                continue
            way = (source.axes, spec.dtype)
            if way not in hashes:
                hashes[way] = xxhash.xxh3_128_hexdigest(raw_bytes(_held(array, source, spec.dtype)))
            if hashes[way] == manifest.fingerprints[name][spec.dtype]:
                del missing[name]
                yield name, _held(array, source, spec.dtype)
        if not missing:
            return
    if missing:
        raise MismatchError(
            f"{base} lacks the values of {counted(len(missing), 'frozen tensor')} of the run, such"
            f" as {min(missing)!r}. Name the checkpoint that the founder started from, or use"
            " gm.load and save the model with its own library."
        )


def _held(array: NDArray[Any], source: Source, dtype: str) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        return source.as_stored(array).astype(DTYPES[dtype], copy=False)


def _arrays(base: Path) -> Iterator[NDArray[Any]]:
    files = sorted(base.glob("*.safetensors")) if base.is_dir() else [base]
    if not files or not files[0].is_file():
        raise ConfigurationError(
            f"There is no safetensors file at {base}. Name one on this machine, or its folder."
        )
    for file in files:
        try:
            with safetensors.safe_open(file, "numpy") as checkpoint:
                for name in checkpoint.offset_keys():
                    if checkpoint.get_slice(name).get_dtype() in DTYPES:
                        yield checkpoint.get_tensor(name)
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigurationError(f"Cannot read {file} as safetensors: {error}.") from None

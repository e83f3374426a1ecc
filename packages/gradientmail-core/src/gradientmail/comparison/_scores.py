"""One model's scores, checked."""

import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Self, SupportsFloat

from gradientmail.errors import ConfigurationError

# Far above any real score, and low enough that no sum overflows.
_LARGEST = 1e100


@dataclass(frozen=True)
class Scores:
    """A score for each example. Make one with ``Scores.of`` or ``read_scores``."""

    name: str
    sha256: str
    ids: tuple[str, ...]
    values: tuple[float, ...]
    clusters: tuple[str, ...] | None
    groups: tuple[str, ...] | None

    @classmethod
    def of(
        cls,
        values: Iterable[SupportsFloat],
        *,
        ids: Iterable[object] | None = None,
        clusters: Iterable[object] | None = None,
        groups: Iterable[object] | None = None,
        name: str = "scores",
    ) -> Self:
        """Scores from memory. Without ``ids``, examples are paired by position.

        Examples that are not independent, such as the passages of one document, share a cluster.
        Each group gets a result of its own.
        """
        try:
            numbers = tuple(float(value) for value in values)
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigurationError(f"{name}: give one number for each example.") from error
        if not numbers:
            raise ConfigurationError(f"{name} holds no scores.")
        names = _labels(range(len(numbers)) if ids is None else ids, "ids", len(numbers), name)
        if "" in names:
            raise ConfigurationError(f"{name}: example {names.index('') + 1} has no id. Add one.")
        if twice := [key for key, count in Counter(names).items() if count > 1]:
            raise ConfigurationError(
                f"{name} has duplicate ids: {some(twice)}. Keep one score for each example."
            )
        if bad := [key for key, x in zip(names, numbers, strict=True) if not abs(x) <= _LARGEST]:
            raise ConfigurationError(
                f"{name} has scores that are not finite, or above {_LARGEST:g}, for {some(bad)}."
                " Score those examples again, or remove them from both files."
            )
        by_cluster = _optional(clusters, "cluster", names, name)
        by_group = _optional(groups, "group", names, name)
        digest = hashlib.sha256(json.dumps([names, numbers, by_cluster, by_group]).encode())
        return cls(name, digest.hexdigest(), names, numbers, by_cluster, by_group)


def some(names: Collection[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(repr(name[:60]) for name in sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"


def _labels(given: Iterable[object], what: str, count: int, name: str) -> tuple[str, ...]:
    # macOS writes accents as two characters, and spreadsheets pad with no-break spaces.
    texts = (unicodedata.normalize("NFC", "" if label is None else str(label)) for label in given)
    labels = tuple(" ".join(text.replace("\u200b", "").split()) for text in texts)
    if len(labels) != count:
        raise ConfigurationError(f"{name} has {count:,} scores but {len(labels):,} {what}.")
    return labels


def _optional(
    given: Iterable[object] | None, what: str, ids: tuple[str, ...], name: str
) -> tuple[str, ...] | None:
    if given is None or not any(labels := _labels(given, f"{what} labels", len(ids), name)):
        return None
    if blank := [key for key, label in zip(ids, labels, strict=True) if not label]:
        raise ConfigurationError(
            f"{name} gives no {what} for {some(blank)}. Give every example one, or none of them."
        )
    return labels

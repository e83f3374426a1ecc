"""A column of numbers, with either decimal mark."""

import re
from collections.abc import Sequence
from decimal import Decimal

from gradientmail.errors import ConfigurationError

_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word)
    for sign in ("", "+", "-")
    for word in ("nan", "inf", "infinity")
}
_TIDY = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_OTHER = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"(?P<whole>[+-]?(?:[1-9][0-9]{{0,2}}(?:[{other} '][0-9]{{3}})+|[0-9]*))"
        rf"(?:[{mark}](?P<part>[0-9]*))?(?P<power>e[+-]?[0-9]{{1,4}})? ?(?P<percent>%)?"
    )
    for mark, other in _OTHER.items()
}


def parse_column(
    cells: Sequence[tuple[str, str]], decimal: str | None, point_is_usual: bool
) -> list[float]:
    """The value of each ``(place, text)``.

    Without ``decimal``, the mark is the one that fits every cell. If both do, and give different
    numbers, a point is assumed only where ``point_is_usual``.
    """
    marks = [decimal] if decimal else [".", ","]
    readings = {mark: [_parse(text, mark) for _, text in cells] for mark in marks}
    for index, (place, text) in enumerate(cells):
        if all(values[index] is None for values in readings.values()):
            problem = f"the score {text[:40]!r} is not a number" if text else "there is no score"
            if decimal and text:
                problem += f" with {decimal!r} as the decimal mark"
            raise ConfigurationError(
                f"{place}: {problem}. Correct it, or remove the example from both files."
            )
    fitting = [[x for x in values if x is not None] for values in readings.values()]
    fitting = [values for values in fitting if len(values) == len(cells)]
    if not fitting:
        (place, text), (other_place, other) = (cells[readings[mark].index(None)] for mark in marks)
        raise ConfigurationError(
            f"{place} has a decimal comma ({text!r}) but {other_place} a decimal point ({other!r})."
            " Write all scores one way."
        )
    for (place, text), first, last in zip(cells, fitting[0], fitting[-1], strict=True):
        if first != last and text.lower() not in _WORDS and ("," in text or not point_is_usual):
            low, high = sorted((first, last), key=abs)
            raise ConfigurationError(
                f"{place}: the score {text!r} could be {low:g} or {high:g}. Name the decimal mark"
                " with --decimal . or --decimal , (decimal= in Python)."
            )
    return fitting[0]


def _parse(text: str, mark: str) -> float | None:
    # A leading apostrophe is how a spreadsheet marks a number as text.
    text = text.translate(_TIDY).lower().removeprefix("'")
    if text in _WORDS:
        return _WORDS[text]
    match = _FORMS[mark].fullmatch(text)
    if match is None or not (match["whole"].lstrip("+-") or match["part"]):
        return None
    whole = re.sub(r"[., ']", "", match["whole"])
    number = f"{whole}.{match['part'] or 0}{match['power'] or ''}"
    return float(Decimal(number).scaleb(-2) if match["percent"] else number)

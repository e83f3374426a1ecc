"""Charts as inline SVG, which needs no script and no network."""

import html
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gradientmail.display import as_text
from gradientmail.inspection._looking.timeline import Stretch

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 200, 58, 16, 8, 22
_WIDE, _NAMES, _ROW, _LONGEST_NAME = 1160, 170, 20, 22
_SHADES = 5


@dataclass(frozen=True)
class Line:
    """A value for each stretch, or None, drawn in the style that a class of the page gives it."""

    label: str
    style: str
    values: Sequence[float | None]


def text(value: object) -> str:
    """Anything from the mailbox, as text that a browser shows and does not interpret."""
    return html.escape(as_text(str(value)))


def lines(
    stretches: Sequence[Stretch],
    drawn: Sequence[Line],
    label: Callable[[float], str] = "{:.4g}".format,
    include: Sequence[float] = (),
) -> str:
    """A line chart over the rounds, with its legend. The axis also covers ``include``."""
    xs = [(stretch.rounds.start + stretch.rounds.stop) / 2 for stretch in stretches]
    # A diverged run reports numbers that no axis could span.
    points = [
        [(x, y) for x, y in zip(xs, line.values, strict=True) if y is not None and abs(y) < 1e100]
        for line in drawn
    ]
    if not (values := [y for line in points for _, y in line]):
        return '<p class="none">Nothing was reported.</p>'
    low, high = min([*values, *include]), max([*values, *include])
    rounds = stretches[-1].rounds.stop
    logarithmic = not include and low > 0 and high > 30 * low
    scale = math.log10 if logarithmic else float
    if logarithmic:
        powers = range(math.floor(scale(low)), math.ceil(scale(high)) + 1)
        stride = math.ceil(len(powers) / 6)
        ticks = [10.0**power for power in range(powers[0], powers[-1] + stride, stride)]
    else:
        ticks = _ticks(low, high, 4)
    bottom, span = _HEIGHT - _BOTTOM, scale(ticks[-1]) - scale(ticks[0])

    def place(x: float, y: float) -> str:
        return f"{_LEFT + x / rounds * (_WIDTH - _LEFT - _RIGHT):.1f},{height(y):.1f}"

    def height(y: float) -> float:
        return bottom - (scale(y) - scale(ticks[0])) / span * (bottom - _TOP)

    shapes = [
        f'<path class="grid" d="M{place(0, tick)}H{_WIDTH - _RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{height(tick) + 4:.1f}" text-anchor="end">{label(tick)}</text>'
        for tick in ticks
    ]
    shapes += _round_axis(rounds, _LEFT, _WIDTH - _RIGHT, _HEIGHT - 4, 5)
    legend = []
    for line, found in zip(drawn, points, strict=True):
        if found:
            path = "L".join(place(x, y) for x, y in found)
            title = f"<title>{text(line.label)}: {label(found[-1][1])} at the end</title>"
            shapes.append(f'<path class="line {line.style}" d="M{path}h0">{title}</path>')
            legend.append(f'<span><i class="{line.style}"></i>{text(line.label)}</span>')
    return f'{_svg(_WIDTH, _HEIGHT, shapes)}<p class="legend">{"".join(legend)}</p>'


def participation(stretches: Sequence[Stretch], styles: Sequence[tuple[str, str]]) -> str:
    """A row for each learner, darker where more rounds merged its work, with its rejections."""
    if not styles:
        return '<p class="none">No work has been committed.</p>'
    rounds, shapes = stretches[-1].rounds.stop, []
    unit = (_WIDE - _NAMES - _RIGHT) / rounds
    for row, (name, style) in enumerate(styles):
        top, short = row * _ROW, as_text(name)
        short = short if len(short) <= _LONGEST_NAME else f"{short[:12]}…{short[-9:]}"
        shapes.append(
            f'<text class="name" x="{_NAMES - 8}" y="{top + 12}" text-anchor="end">{text(short)}'
            f"<title>{text(name)}</title></text>"
        )
        shades = [math.ceil(_SHADES * one.took_part[name] / max(one.read, 1)) for one in stretches]
        paths: dict[int, str] = {}
        for shade, group in itertools.groupby(zip(shades, stretches, strict=True), lambda p: p[0]):
            spans = [stretch.rounds for _, stretch in group]
            left, right = _NAMES + spans[0].start * unit, _NAMES + spans[-1].stop * unit
            paths[shade] = f"{paths.get(shade, '')}M{left:.0f},{top + 8}H{right:.0f}"
        shapes += (
            f'<path class="band {style}" opacity="{shade / _SHADES or 0.06}" d="{path}"/>'
            for shade, path in paths.items()
        )
        refused = [one.rounds for one in stretches if one.rejected[name]]
        marks = "".join(f"M{_NAMES + (r.start + r.stop) / 2 * unit:.0f},{top}v16" for r in refused)
        shapes.append(f'<path class="rejected" d="{marks}"/>' if marks else "")
    bottom = len(styles) * _ROW + 14
    shapes += _round_axis(rounds, _NAMES, _WIDE - _RIGHT, bottom - 2, 10)
    return _svg(_WIDE, bottom, shapes)


def _round_axis(rounds: int, left: int, right: int, y: int, count: int) -> Iterator[str]:
    for tick in _ticks(0, rounds, count):
        if tick <= rounds and tick.is_integer():
            x = left + tick / rounds * (right - left)
            anchor = "end" if x > right - 12 else "middle"
            yield f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{tick:,.0f}</text>'


def _ticks(low: float, high: float, count: int) -> list[float]:
    """About ``count`` steps of 1, 2 or 5 times a power of ten, which cover the range."""
    if high - low <= max(1e-9 * abs(high), 1e-100):
        high = low + (abs(low) / 10 if abs(low) > 1e-100 else 1)
    power = 10.0 ** math.floor(math.log10((high - low) / count))
    step = next(m * power for m in (1, 2, 5, 10, 20) if m * power * (count + 1) >= high - low)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _svg(width: int, height: int, shapes: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(shapes)}</svg>'

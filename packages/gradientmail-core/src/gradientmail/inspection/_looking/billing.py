"""What one node costs in a day, at this store and at others."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from gradientmail.algorithms import DiLoCo
from gradientmail.display import dollars
from gradientmail.inspection._looking.prices import SOURCE, TABLE, Prices
from gradientmail.inspection._looking.usage import Usage, usage

_DAYS_PER_MONTH = 365.25 / 12
# Another store is far cheaper if it saves this share of the bill, and these dollars a day.
_FAR_CHEAPER = 0.5
_WORTH_MOVING = 0.25


@dataclass(frozen=True, kw_only=True)
class Charges:
    """US dollars for one node and one day, at one store."""

    store: str
    requests: float
    downloads: float
    storage: float
    total: float


@dataclass(frozen=True, kw_only=True)
class Bill:
    """An estimate for a run's settings, with the node outside the store's cloud.

    Attributes:
        settings: What it assumes, in words.
        here: The charges at the examined store, if its prices are known or were given.
        elsewhere: Those at the other stores of the price table.
        advice: Names a store without download fees, if that would be far cheaper.
        prices: Where the table's prices come from.
    """

    settings: str
    here: Charges | None
    elsewhere: tuple[Charges, ...]
    advice: str | None
    prices: str = SOURCE


def bill(
    algorithm: DiLoCo,
    parameters: int,
    step_seconds: float,
    learners: int,
    store: str | None,
    overrides: Mapping[str, float],
) -> Bill:
    """The bill at ``store``, a name in the price table, with some of its prices replaced."""
    used = usage(algorithm, parameters, step_seconds, learners)
    here = None
    if overrides:
        prices = dataclasses.replace(TABLE.get(store or "", Prices()), **overrides)
        here = _charges(f"{store or 'this store'}, at your prices", prices, used)
    elif store:
        here = _charges(store, TABLE[store], used)
    elsewhere = [_charges(name, prices, used) for name, prices in TABLE.items() if name != store]
    return Bill(
        settings=(
            f"{learners:,} learners, {parameters:,} parameters, {step_seconds:.3g} s per step,"
            f" sync_every={algorithm.sync_every}, codec={algorithm.codec!r},"
            f" fragments={algorithm.fragments}"
        ),
        here=here,
        elsewhere=tuple(elsewhere),
        advice=_advice(here, _charges("R2", TABLE["R2"], used)) if here else None,
    )


def _charges(store: str, prices: Prices, used: Usage) -> Charges:
    requests = (used.writes * prices.writes + used.reads * prices.reads) / 1e6
    downloads = used.downloaded / 1e9 * prices.downloads
    storage = used.stored / 1e9 * prices.storage / _DAYS_PER_MONTH
    total = requests + downloads + storage
    return Charges(
        store=store, requests=requests, downloads=downloads, storage=storage, total=total
    )


def _advice(here: Charges, free: Charges) -> str | None:
    saving = min(here.total - free.total, here.downloads)
    if saving < max(_FAR_CHEAPER * here.total, _WORTH_MOVING):
        return None
    return (
        f"Downloads are {here.downloads / here.total:.0%} of this bill. A store without download"
        f" fees would be far cheaper: {dollars(free.total * _DAYS_PER_MONTH)} a month for each node"
        f" on {free.store}, and not {dollars(here.total * _DAYS_PER_MONTH)}. A node in the bucket's"
        " own cloud region pays no download fees either."
    )

"""Finding out whether this machine and a store can carry a run."""

import contextlib
import os
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from gradientmail import plugins
from gradientmail.display import duration, size
from gradientmail.errors import ConfigurationError, GradientMailError, MailboxError
from gradientmail.inspection._looking.planning import Link, Plan, plans
from gradientmail.inspection._work import Meter, OnProgress
from gradientmail.learner.background import run_blocking
from gradientmail.limits import MAX_LEARNERS, MAX_NOTE_BYTES, MAX_PARAMETERS
from gradientmail.loading import open_patiently
from gradientmail.mailbox import Location
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.patience import PatientMailbox
from gradientmail.runtime.join import admission, probing
from gradientmail.settings import positive, whole

_RACES, _RACERS = 8, 8
# Payloads travel as parts of up to 4 MiB, a few at a time. A slow link is measured with less.
_STREAMS, _PART_SIZES, _ENOUGH_SECONDS = 4, (1 << 16, 1 << 19, 1 << 22), 1.0


@dataclass(frozen=True)
class Check:
    """One thing that was tried, and what came of it."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The checks up to the first of the store's that failed, the link, and a plan by codec."""

    checks: tuple[Check, ...]
    link: Link | None
    plans: tuple[Plan, ...]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for check in self.checks)


def doctor(
    mailbox: Location,
    *,
    parameters: int | None = None,
    step_seconds: float | None = None,
    learners: int = 4,
    on_progress: OnProgress = None,
) -> Diagnosis:
    """Check the plugins and the store, and measure the link. Failures are in the result.

    It writes up to 20 MB under ``probes/`` and deletes it again, which disturbs no run. Given a
    model's trainable ``parameters`` and its ``step_seconds``, it also suggests settings.
    """
    if (parameters is None) != (step_seconds is None):
        raise ConfigurationError("A suggestion needs the parameters and the step time. Give both.")
    learners = whole("learners", learners, 1, MAX_LEARNERS)
    if parameters is not None:
        parameters = whole("parameters", parameters, 1, MAX_PARAMETERS)
        step_seconds = positive("step_seconds", step_seconds)
    examination = _Examination(mailbox)
    checks = (*_plugins(), *run_blocking(examination.run(on_progress)))
    link, found = examination.link, tuple[Plan, ...]()
    if link and parameters and step_seconds:
        found = plans(link, parameters, step_seconds, learners)
    return Diagnosis(checks=checks, link=link, plans=found)


def _plugins() -> Iterator[Check]:
    for plugin in plugins.installed():
        offers = [f"{kind} {', '.join(names)}" for kind, names in sorted(plugin.offers.items())]
        error = plugin.error
        # A plugin loads without its framework. Making its backend shows whether that is there.
        for name, backend in plugin.offers.get("backends", {}).items():
            try:
                backend()
            except ModuleNotFoundError as missing:
                offers.append(f"but the module {missing.name!r} is not installed")
            except Exception as failure:
                error = f"its backend {name!r} failed to start: {failure!r}"
        yield Check(f"plugin {plugin.name}", not error, error or "; ".join(offers))
    for clash in plugins.clashes(plugins.installed()):
        yield Check("plugin names", False, clash)


class _Examination:
    """The store's checks. Each returns what it found, or raises."""

    _mailbox: PatientMailbox

    def __init__(self, location: Location) -> None:
        self.link: Link | None = None
        self._location, self._prefix = location, keys.PROBES + secrets.token_hex(8)
        self._written: set[str] = set()

    async def run(self, on_progress: OnProgress) -> list[Check]:
        steps: dict[str, Callable[[], Awaitable[str]]] = {
            "reading": self._read,
            "writing": self._write,
            "create-once": self._race,
            "link": self._measure,
        }
        checks, meter = [], Meter(on_progress, "Trying the store", len(steps))
        try:
            for name, step in steps.items():
                checks.append(Check(name, True, await step()))
                meter.advance()
        except GradientMailError as error:
            checks.append(Check(name, False, str(error)))
        finally:
            if self._written:
                with contextlib.suppress(MailboxError):
                    await self._mailbox.delete(sorted(self._written))
        return checks

    def _key(self, name: object) -> str:
        self._written.add(key := f"{self._prefix}.{name}")
        return key

    async def _read(self) -> str:
        self._mailbox = mailbox = open_patiently(self._location)
        try:
            holds = "holds a run" if await admission.inspect(mailbox) else "can take a new run"
        except ConfigurationError:
            holds = "holds other things, so a run needs a folder of its own inside it"
        return f"{mailbox.url} {holds}"

    async def _write(self) -> str:
        mailbox, key = self._mailbox, self._key("write")
        await mailbox.put(key, b"written")
        stored = await mailbox.get(key, MAX_NOTE_BYTES)
        listed = key in {entry.key for entry in await mailbox.list(keys.PROBES)}
        await mailbox.delete([key])
        if bytes(stored or b"") != b"written" or not listed or await mailbox.get(key) is not None:
            raise MailboxError(
                f"{mailbox.url} does not show a write or a deletion at once. Use a store that is"
                " strongly consistent, with no cache in front of it."
            )
        return "these credentials may write, list and delete, and changes show at once"

    async def _race(self) -> str:
        await probing.probe(self._mailbox, _RACES, _RACERS)
        return f"each of {_RACES} races between {_RACERS} writers had one winner"

    async def _measure(self) -> str:
        mailbox, names = self._mailbox, [self._key(f"part{n}") for n in range(_STREAMS)]
        waits = [await _timed(mailbox.get(self._key("absent"))) for _ in range(7)]
        for part_size in _PART_SIZES:
            up, down = await self._transfer(names, os.urandom(part_size))
            if up + down > _ENOUGH_SECONDS:
                break
        moved, latency = _STREAMS * part_size, statistics.median(waits)
        self.link = Link(latency=latency, upload=moved / up, download=moved / down)
        return (
            f"{duration(latency)} a request, {size(moved / up)}/s up, {size(moved / down)}/s down"
        )

    async def _transfer(self, names: list[str], data: bytes) -> tuple[float, float]:
        mailbox, length = self._mailbox, len(data)
        up = await _timed(each(lambda key: mailbox.put(key, data), names, _STREAMS))
        return up, await _timed(each(lambda key: mailbox.get(key, length, length), names, _STREAMS))


async def _timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began

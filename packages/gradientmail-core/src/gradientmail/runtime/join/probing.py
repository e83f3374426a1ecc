"""Trying a store's create-once, on which every commit rests, and what the credentials allow."""

import secrets

from gradientmail.errors import MailboxError
from gradientmail.limits import MAX_NOTE_BYTES
from gradientmail.protocol import keys
from gradientmail.protocol.concurrency import each
from gradientmail.protocol.patience import PatientMailbox


async def probe(mailbox: PatientMailbox, races: int, racers: int = 4) -> bool:
    """Raise if two creates of one key can both succeed.

    Some stores ignore the condition. Others check it and then write, which only a race shows.

    Returns:
        Whether these credentials may delete. If not, the probes stay.
    """
    names = [keys.PROBES + secrets.token_hex(8) for _ in range(races)]
    sound = await each(lambda key: _race(mailbox, key, racers), names)
    overwritten = await mailbox.create(names[0], b"late")
    overwritten = overwritten or await _read(mailbox, names[0]) in (b"late", b"")
    may_delete = await mailbox.discard(names)
    if overwritten:
        raise _unfit(mailbox, "ignores create-once (If-None-Match)")
    if not all(sound):
        raise _unfit(mailbox, "let two racing writers both create one key")
    return may_delete


async def _race(mailbox: PatientMailbox, key: str, racers: int) -> bool:
    """Whether at most one racer was told that it had won, and the key holds what that one wrote."""
    bodies = [b"racer %d" % racer for racer in range(racers)]
    told = await each(lambda body: mailbox.create(key, body), bodies, racers)
    winners = [body for body, won in zip(bodies, told, strict=True) if won]
    if not winners:
        # The winner's reply was lost, or the store turned all of them away for the moment.
        await mailbox.decide(key, bodies[0], MAX_NOTE_BYTES)
        return True
    return winners == [await _read(mailbox, key)]


async def _read(mailbox: PatientMailbox, key: str) -> bytes:
    return bytes(await mailbox.get(key, MAX_NOTE_BYTES) or b"")


def _unfit(mailbox: PatientMailbox, flaw: str) -> MailboxError:
    return MailboxError(
        f"{mailbox.url} {flaw}, so two nodes could commit different things. Use a store with an"
        " atomic create-once, such as S3, R2, MinIO or a folder."
    )

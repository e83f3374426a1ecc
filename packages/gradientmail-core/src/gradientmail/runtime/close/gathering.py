"""How long a closer waits for a round's deltas."""

import math

from gradientmail.protocol.concurrency import together
from gradientmail.protocol.records import Marker
from gradientmail.rounds.closing import Tally
from gradientmail.rounds.pacing import Pacing
from gradientmail.runtime.close.inbox import Inbox
from gradientmail.runtime.follow.openings import Opening
from gradientmail.runtime.follow.presence import Presence
from gradientmail.runtime.member import Member
from gradientmail.runtime.tasks import Tasks

# The most seconds that a node on its way out waits for others.
_LEAVERS_GRACE = 2.0


async def gather(
    inbox: Inbox,
    opening: Opening,
    member: Member,
    tasks: Tasks,
    pacing: Pacing,
    presence: Presence,
    unhurried: bool,
) -> None:
    """Fill the inbox: wait for the quorum, and then for the punctual learners until grace ends.

    Args:
        unhurried: Whether training goes on, however long the round takes.
    """
    began = member.clock.now()
    deadline = math.inf
    if unhurried and presence.at_rest and len(presence.roster.members) > 1:
        # Listings cost money, and one at the right time usually finds every delta.
        await tasks.until(lambda: not presence.at_rest, opening.at + pacing.deltas_due() - began)
    while True:
        await together(inbox.look(), presence.glance(began))
        tally = _tally(inbox, opening.marker, member.learner, pacing, presence)
        now = member.clock.now()
        if tally.quorate(inbox.quorum):
            if deadline == math.inf:
                # Until lags have been measured, the time that the quorum took is the best hint.
                hint = 0.0 if pacing.lag else now - opening.at
                deadline = now + max(pacing.grace(), hint)
            if presence.leaving:
                deadline = min(deadline, now + _LEAVERS_GRACE)
            if now >= deadline or tally.complete:
                return
        else:
            deadline = math.inf
        delay = pacing.delta_poll_delay(now - opening.at)
        await _pause(inbox, tasks, presence, min(delay, deadline - now))


async def _pause(inbox: Inbox, tasks: Tasks, presence: Presence, seconds: float) -> None:
    """Wait, unless this node's own part in the round changes, or a peer comes or goes."""

    def situation() -> tuple[object, ...]:
        return inbox.own(), presence.leaving, presence.roster.members

    before = situation()
    await tasks.until(lambda: situation() != before, seconds)


def _tally(inbox: Inbox, marker: Marker, closer: str, pacing: Pacing, presence: Presence) -> Tally:
    roster = presence.roster
    arrived = {key.learner for key in (*inbox.accepted, *inbox.rejected)}
    leavers = {name for name, key in roster.members.items() if key.state == "leaving"}
    parting = any(contribution.header.parting for contribution in inbox.accepted.values())
    training = roster.training()
    if presence.leaving:
        training.discard(closer)
    grace = pacing.grace()
    punctual = {name for name in training if pacing.standings.punctual(name, grace)}
    return Tally(
        arrived=arrived,
        training=training,
        punctual=set() if marker.parting else punctual,
        waived=marker.parting or presence.leaving or parting or bool(arrived & leavers),
    )

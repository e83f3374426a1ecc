"""How exactly a lone leaver has the time to send its last work."""

import math

from gradientmail.codecs import codec_named
from gradientmail.runtime.member import Member

# What a run in a float codec falls back on. Losing the rounding beats losing whole fragments.
LAST_RESORT = "int8"
# The rest is for the requests around the uploads, and for a link that slows down.
_SHARE_OF_THE_TIME = 0.5


class Farewell:
    """Judges by all the fragments whose last work has not been committed yet."""

    def __init__(self, member: Member) -> None:
        self._clock = member.clock
        self._link = member.run.mailbox.link
        self._unsent = {layout.index: layout.size for layout in member.run.layouts}
        self._deadline = math.inf

    def leave_within(self, seconds: float) -> None:
        """Note a deadline. The earliest counts."""
        self._deadline = min(self._deadline, self._clock.now() + seconds)

    def arrived(self, fragment: int) -> None:
        """Note that a fragment's last work is committed."""
        self._unsent.pop(fragment, None)

    def affords(self, codec: str) -> bool:
        """Whether the rest would arrive in time in this codec. Exact weights are ``fp32``."""
        size = sum(self._unsent.values()) * codec_named(codec).bits / 8
        seconds = _SHARE_OF_THE_TIME * (self._deadline - self._clock.now())
        return self._link.upload_seconds(size) <= max(seconds, 0.0)

    def codec(self, runs: str) -> str:
        """The codec for a delta, given the run's."""
        if self.affords(runs) or codec_named(runs).bits <= codec_named(LAST_RESORT).bits:
            return runs
        return LAST_RESORT

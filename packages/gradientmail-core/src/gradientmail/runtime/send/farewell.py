"""Whether a lone leaver has the time to send its weights exactly."""

import math

from gradientmail.runtime.member import Member

# The rest is for the requests around the uploads, and for a link that slows down.
_SHARE_OF_THE_TIME = 0.5


class Farewell:
    """Exact weights take four bytes each. A delta in the run's codec loses only its rounding."""

    def __init__(self, member: Member) -> None:
        self._clock = member.clock
        self._link = member.run.mailbox.link
        self._unsent = {layout.index: 4 * layout.size for layout in member.run.layouts}
        self._deadline = math.inf

    def leave_within(self, seconds: float) -> None:
        """Note a deadline. The earliest counts."""
        self._deadline = min(self._deadline, self._clock.now() + seconds)

    def arrived(self, fragment: int) -> None:
        """Note that a fragment's last work is committed."""
        self._unsent.pop(fragment, None)

    def affords_weights(self, codec: str) -> bool:
        """Whether all fragments that have not arrived would do so in time as weights."""
        size = sum(self._unsent.values())
        seconds = _SHARE_OF_THE_TIME * (self._deadline - self._clock.now())
        return codec == "fp32" or self._link.upload_seconds(size) <= seconds

"""What a run stores, and how to read it."""

from gradientmail.protocol.exchange import Exchange
from gradientmail.protocol.manifest import Manifest
from gradientmail.protocol.records import Lease, Participant, Rejection, RoundRecord, Version

__all__ = ["Exchange", "Lease", "Manifest", "Participant", "Rejection", "RoundRecord", "Version"]

"""The record of a round that merges nothing, from which every other is made."""

from gradientmail.protocol.records import RoundRecord
from gradientmail.protocol.run import Run
from gradientmail.rounds import screening


def blank_record(run: Run, round: int, closer: str, earlier: RoundRecord | None) -> RoundRecord:
    """It carries the digest and the tallies forward from ``earlier``, the fragment's last."""
    fragment = round % run.fragments
    manifest = run.manifest
    return RoundRecord(
        round=round,
        fragment=fragment,
        version=run.version_at(fragment, round),
        digest=earlier.digest if earlier else manifest.digests[fragment],
        closer=closer,
        spent=screening.spend(earlier.spent if earlier else (), (), round),
        scale=earlier.scale if earlier else 0.0,
        steps=(earlier or manifest).steps,
        samples=(earlier or manifest).samples,
    )

"""The entry point: serves ``gs://bucket/prefix``."""

from gradientmail.mailbox import Mailbox
from gradientmail.plugins import Factories, hookimpl


@hookimpl
def gradientmail_mailboxes() -> Factories:
    return {"gs": _open}


def _open(url: str) -> Mailbox:
    # Every process imports this module, so the client is imported only for a gs:// URL.
    from gradientmail_gcs.mailbox import GcsMailbox

    return GcsMailbox(url)

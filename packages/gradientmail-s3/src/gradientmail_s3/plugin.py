"""The entry point: serves ``s3://``, ``az://`` and ``hf://``."""

import gradientmail_s3
from gradientmail.mailbox import Mailbox
from gradientmail.plugins import Factories, hookimpl
from gradientmail_s3 import split_url


def _hugging_face(url: str) -> Mailbox:
    # Plugin discovery runs in every process, and must not import obstore.
    from gradientmail_s3._hugging_face import HuggingFaceMailbox

    return HuggingFaceMailbox(url)


@hookimpl
def gradientmail_mailboxes() -> Factories:
    return {
        "s3": lambda url: gradientmail_s3.S3Mailbox(*split_url(url)),
        "az": lambda url: gradientmail_s3.AzureMailbox(*split_url(url)),
        "hf": _hugging_face,
    }

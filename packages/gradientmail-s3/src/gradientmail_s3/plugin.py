"""The entry point: serves ``s3://bucket/prefix`` and ``az://container/prefix``."""

import gradientmail_s3
from gradientmail.plugins import Factories, hookimpl
from gradientmail_s3 import split_url


@hookimpl
def gradientmail_mailboxes() -> Factories:
    return {
        "s3": lambda url: gradientmail_s3.S3Mailbox(*split_url(url)),
        "az": lambda url: gradientmail_s3.AzureMailbox(*split_url(url)),
    }

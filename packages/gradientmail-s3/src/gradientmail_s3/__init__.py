"""Mailboxes in object stores: S3 and its look-alikes, Azure, and any other store of obstore."""

import importlib
from typing import TYPE_CHECKING

from gradientmail_s3._locations import check_endpoint, split_url

if TYPE_CHECKING:
    from gradientmail_s3._azure import AzureMailbox
    from gradientmail_s3._s3 import S3Mailbox
    from gradientmail_s3._store import ObjectStoreMailbox, client_settings

__all__ = [
    "AzureMailbox",
    "ObjectStoreMailbox",
    "S3Mailbox",
    "check_endpoint",
    "client_settings",
    "split_url",
]

# Plugin discovery imports this package in every process, and most never open a bucket.
_LAZY = {
    "AzureMailbox": "_azure",
    "ObjectStoreMailbox": "_store",
    "S3Mailbox": "_s3",
    "client_settings": "_store",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

"""A mailbox in Google Cloud Storage."""

import os

from obstore.exceptions import BaseError
from obstore.store import GCSStore

from gradientmail.errors import ConfigurationError
from gradientmail_s3 import ObjectStoreMailbox, check_endpoint, client_settings, split_url


class GcsMailbox(ObjectStoreMailbox):
    """Holds a run at ``gs://bucket/prefix``, with credentials from the ``GOOGLE_*`` variables.

    This uses Google's own protocol, because its imitation of S3 has no create-once.
    """

    def __init__(self, url: str) -> None:
        bucket, prefix = split_url(url)
        url = f"gs://{bucket}/{prefix}".rstrip("/")
        endpoint = check_endpoint(os.getenv("GOOGLE_BASE_URL"))
        try:
            store = GCSStore(bucket, prefix=prefix or None, **client_settings(endpoint))
        except (BaseError, OSError, ValueError):
            store = None  # obstore's message can quote the key file.
        if store is None:
            raise ConfigurationError(
                f"Cannot open {url}: the Google credentials cannot be read. Check"
                " GOOGLE_APPLICATION_CREDENTIALS or GOOGLE_SERVICE_ACCOUNT_KEY."
            )
        super().__init__(store, url, endpoint=endpoint)

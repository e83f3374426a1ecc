"""A mailbox in a Hugging Face Storage Bucket, through its S3 gateway."""

import os
import re

from gradientmail.errors import ConfigurationError
from gradientmail_s3._locations import check_endpoint, split_url
from gradientmail_s3._s3 import S3Mailbox

_GATEWAY = "https://s3.hf.co"


class HuggingFaceMailbox(S3Mailbox):
    """Holds a run at ``hf://buckets/NAMESPACE/BUCKET/PREFIX``. It signs as ``S3Mailbox`` does."""

    def __init__(self, url: str) -> None:
        kind, rest = split_url(url)
        namespace, _, place = rest.partition("/")
        if kind != "buckets" or not place or not re.fullmatch(r"[A-Za-z0-9._-]+", namespace):
            raise ConfigurationError(
                "A location at Hugging Face is hf://buckets/NAMESPACE/BUCKET/PREFIX. A repository"
                " cannot hold a run, because it has no create-once."
            )
        bucket, _, prefix = place.partition("/")
        gateway = check_endpoint(os.environ.get("GRADIENTMAIL_HF_ENDPOINT") or _GATEWAY)
        super().__init__(
            bucket,
            prefix,
            region="us-east-1",
            endpoint_url=f"{gateway}/{namespace}",
            virtual_hosted=False,
        )
        self._url = f"hf://buckets/{rest}"
        self._where = f"{self._url} at {gateway}"

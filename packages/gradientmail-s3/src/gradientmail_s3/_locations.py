"""Checks on buckets, prefixes and endpoints. What they refuse may be a secret, so none is shown."""

import re

from gradientmail.errors import ConfigurationError

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_ENDPOINT = re.compile(
    r"https?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?(/[A-Za-z0-9._~/-]*)?"
)


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the prefix of ``scheme://bucket/prefix``. The prefix is taken literally."""
    scheme, _, rest = url.partition("://")
    bucket, _, prefix = rest.partition("/")
    if "?" in rest or "@" in bucket or ":" in bucket:
        raise ConfigurationError(
            f"A mailbox URL is {scheme}://bucket/prefix, with no user, password, port or query."
            " Put credentials and the endpoint in the environment."
        )
    return check_place(bucket, prefix)


def check_place(bucket: str, prefix: str) -> tuple[str, str]:
    """The bucket, and the prefix without its outer slashes."""
    if not isinstance(bucket, str) or not _BUCKET.fullmatch(bucket):
        raise ConfigurationError(
            "A bucket's name has only letters, digits, dots, hyphens and underscores. Give it"
            " apart from the prefix, or pass a whole URL to gradientmail.open_mailbox."
        )
    if isinstance(prefix, str):
        prefix = prefix.strip("/")
        if not prefix or (prefix.isprintable() and not {"", ".", ".."} & {*prefix.split("/")}):
            return bucket, prefix
    raise ConfigurationError(
        f"The prefix in the bucket {bucket!r} must be a str such as 'runs/first', without '//',"
        " '.' or '..' as a part, or control characters."
    )


def with_bucket_as_host(endpoint: str, bucket: str) -> str:
    """The endpoint for virtual-hosted requests. obstore expects the bucket to be in it already."""
    scheme, _, rest = endpoint.partition("://")
    if re.match(r"\[|[0-9.]+(:|/|$)", rest):
        raise ConfigurationError(
            "Virtual-hosted addressing needs an endpoint with a host's name, and this one has a"
            " numeric address. Use the name, or unset AWS_VIRTUAL_HOSTED_STYLE_REQUEST."
        )
    return endpoint if rest.startswith(f"{bucket}.") else f"{scheme}://{bucket}.{rest}"


def check_endpoint(endpoint: str | None) -> str | None:
    """The endpoint without a trailing slash, or None if there is none.

    obstore panics on a malformed endpoint, and repeats a password in every error.
    """
    if not endpoint:
        return None
    match = _ENDPOINT.fullmatch(str(endpoint).strip())
    if match is None or int(match["port"] or 0) > 65535:
        raise ConfigurationError(
            "The endpoint must look like 'https://host' or 'http://host:9000', with no user,"
            " password or query. Put credentials in the environment."
        )
    return match[0].rstrip("/")

"""``S3Mailbox``, which the distribution gradientmail-s3 supplies."""

from gradientmail.errors import MissingPluginError

try:
    from gradientmail_s3 import S3Mailbox
except ModuleNotFoundError as error:
    raise MissingPluginError(
        f"S3Mailbox needs the module {error.name!r}. Install gradientmail-s3."
    ) from error

__all__ = ["S3Mailbox"]

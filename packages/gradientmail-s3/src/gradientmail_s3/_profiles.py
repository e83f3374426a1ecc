"""AWS profiles, SSO and the rest of boto3's credential chain, which obstore does not read."""

import contextlib
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import botocore.exceptions
import botocore.session

from gradientmail.errors import ConfigurationError
from gradientmail_s3._failures import CredentialsError, Failure

if TYPE_CHECKING:
    from obstore.store import S3Credential

# obstore keeps an answer for this long. botocore has its own cache, so asking again costs little.
_TRUSTED_FOR = timedelta(seconds=1)


class Profile:
    """A profile's region and endpoint. Calling it gives its credentials, renewed as needed."""

    # By default obstore takes an answer for expired five minutes early.
    refresh_threshold = timedelta(0)

    def __init__(self, name: str | None) -> None:
        self._session = botocore.session.Session(profile=name)
        self._lock = threading.Lock()
        self._name = self._session.profile or "default"
        self._asked_for = name
        self._stamps = self._file_stamps()
        config = self._read()
        s3 = config.get("s3")
        self.virtual_hosted = isinstance(s3, dict) and s3.get("addressing_style") == "virtual"
        services = self._session.full_config.get("services", {}).get(config.get("services"), {})
        self.region: str | None = config.get("region")
        self.endpoint: str | None = services.get("s3", {}).get(
            "endpoint_url", config.get("endpoint_url")
        )

    def __call__(self) -> "S3Credential":
        try:
            with self._lock:
                # botocore reads its files once, and tools such as saml2aws rewrite them.
                if (stamps := self._file_stamps()) != self._stamps:
                    self._stamps = stamps
                    self._session = botocore.session.Session(profile=self._asked_for)
                credentials = self._session.get_credentials()
            frozen = credentials and credentials.get_frozen_credentials()
        except Exception as error:
            offline = botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError
            # The text of the error can hold a credential process's output.
            reason = (
                f"the AWS profile {self._name!r} gave no credentials ({type(error).__name__})."
                " Check it, or run 'aws sso login'"
            )
            raise CredentialsError(Failure(reason, isinstance(error, offline))) from None
        if not frozen:
            raise CredentialsError(
                Failure(
                    "no AWS credentials were found. Set AWS_ACCESS_KEY_ID and"
                    " AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
                )
            )
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _TRUSTED_FOR,
        }

    def _file_stamps(self) -> list[tuple[int, int, int]]:
        stamps = []
        for setting in ("config_file", "credentials_file"):
            with contextlib.suppress(OSError):
                found = Path(self._session.get_config_variable(setting)).expanduser().stat()
                stamps.append((found.st_ino, found.st_mtime_ns, found.st_size))
        return stamps

    def _read(self) -> dict[str, Any]:
        try:
            return dict(self._session.get_scoped_config())
        except botocore.exceptions.ProfileNotFound:
            problem = (
                f"There is no AWS profile {self._name!r}. Check AWS_PROFILE and ~/.aws/config."
            )
        except botocore.exceptions.BotoCoreError:
            problem = "Cannot parse ~/.aws/config or ~/.aws/credentials. Correct the file."
        raise ConfigurationError(problem)

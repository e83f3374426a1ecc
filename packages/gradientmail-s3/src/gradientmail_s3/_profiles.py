"""AWS profiles, SSO and the rest of boto3's credential chain, which obstore does not read."""

import threading
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import botocore.exceptions
import botocore.session

from gradientmail.errors import ConfigurationError
from gradientmail_s3._failures import CredentialsError, Failure

if TYPE_CHECKING:
    from obstore.store import S3Credential

# botocore hands out no credentials with under ten minutes left, and obstore asks for new ones
# five minutes before this runs out.
_TRUSTED_FOR = timedelta(minutes=9)


class Profile:
    """A profile's region and endpoint. Calling it gives its credentials, renewed as needed."""

    def __init__(self, name: str | None) -> None:
        self._session = botocore.session.Session(profile=name)
        self._lock = threading.Lock()
        self._name = self._session.profile or "default"
        config = self._read()
        services = self._session.full_config.get("services", {}).get(config.get("services"), {})
        self.region: str | None = config.get("region")
        self.endpoint: str | None = services.get("s3", {}).get(
            "endpoint_url", config.get("endpoint_url")
        )

    def __call__(self) -> "S3Credential":
        try:
            with self._lock:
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

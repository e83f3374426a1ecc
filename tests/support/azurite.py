"""Microsoft's emulator of Azure Blob Storage."""

import base64
import hmac
import os
from email.utils import formatdate

from support.environment import AZURE_ACCOUNT, AZURE_KEY
from support.servers import BUCKET, Program, request


class Azurite(Program):
    """Azurite's blob service, with its data in memory."""

    program = "azurite-blob"
    scheme = "az"

    def _command(self) -> tuple[list[str], dict[str, str]]:
        arguments = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--silent"]
        arguments += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        accounts = f"{AZURE_ACCOUNT}:{AZURE_KEY}"
        return arguments, {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": accounts}

    def _ready(self) -> bool:
        # obstore makes no containers, so this one request is signed by hand (Shared Key).
        path = f"/{AZURE_ACCOUNT}/{BUCKET}"
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        text = "\n".join([*lines, f"/{AZURE_ACCOUNT}{path}", "restype:container"])
        digest = hmac.digest(base64.b64decode(AZURE_KEY), text.encode(), "sha256")
        headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(digest).decode()}"
        return request(self.port, "PUT", f"{path}?restype=container", headers) in (201, 409)

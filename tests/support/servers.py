"""What the loopback stores have in common."""

import contextlib
import http.client
import secrets
import shutil
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from support.environment import ACCESS_KEY, SECRET_KEY, loopback_environment

BUCKET = "gradientmail"


class Server(ABC):
    """A store on loopback with one bucket. As a context manager it runs during the block."""

    scheme = "s3"
    port: int

    @abstractmethod
    def start(self) -> None:
        """Return once the bucket can be used."""

    @abstractmethod
    def stop(self) -> None:
        """End the server, if it is running."""

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that lead a process to this server."""
        return loopback_environment(self.endpoint)

    def new_url(self) -> str:
        """An empty place in the bucket."""
        return f"{self.scheme}://{BUCKET}/run-{secrets.token_hex(6)}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Program(Server):
    """A server in a process of its own. It keeps its port and its data across restarts."""

    program: str

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        self.port = 0
        self.process: subprocess.Popen[bytes] | None = None

    @classmethod
    def available(cls) -> bool:
        return shutil.which(cls.program) is not None

    @abstractmethod
    def _command(self) -> tuple[list[str], dict[str, str]]:
        """The program's arguments and its environment."""

    @abstractmethod
    def _ready(self) -> bool:
        """Whether the bucket can be used, making it if need be. May raise ``OSError`` for no."""

    def start(self, timeout: float = 60.0) -> None:
        if self.process is not None:
            raise RuntimeError(f"{self.program} is already running")
        self.port = self.port or free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        arguments, environment = self._command()
        log = self.folder / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [self.program, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            self._wait_until_ready(self.process, time.monotonic() + timeout, log)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Kill the process, as a crash would."""
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.process = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def _wait_until_ready(self, process: subprocess.Popen[bytes], until: float, log: Path) -> None:
        while process.poll() is None and time.monotonic() < until:
            try:
                if self._ready():
                    return
            except OSError:
                pass
            time.sleep(0.05)
        raise RuntimeError(f"{self.program} did not start:\n{log.read_text()[-2000:]}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def request(port: int, method: str, path: str, headers: dict[str, str] | None = None) -> int:
    """The status of a request without a body."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as client:
        client.request(method, path, headers=headers or {})
        return client.getresponse().status


def make_bucket(port: int) -> bool:
    """Whether the S3 server now has the bucket."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    signed = AWSRequest("PUT", f"http://127.0.0.1:{port}/{BUCKET}")
    S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(signed)
    return request(port, "PUT", f"/{BUCKET}", dict(signed.headers)) in (200, 409)

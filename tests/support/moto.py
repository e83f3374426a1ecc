"""An S3 imitation inside this process, which needs nothing but pip."""

import contextlib
import logging
import threading
from unittest import mock

from support.servers import Server, make_bucket


class Moto(Server):
    """moto's S3 behind a socket, since its in-process mock cannot intercept obstore."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def start(self) -> None:
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.responses import S3Response
        from werkzeug.serving import make_server

        # moto tests If-None-Match and then writes, and closes an object that it replaces while
        # others still read it. Taking turns gives it S3's atomicity.
        turn = threading.RLock()
        for name in ("put_object", "get_object"):
            patch = mock.patch.object(S3Response, name, _in_turn(turn, getattr(S3Response, name)))
            self._cleanup.enter_context(patch)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
        self.port = server.port
        threading.Thread(
            target=server.serve_forever, args=(0.05,), name="moto", daemon=True
        ).start()
        self._cleanup.callback(server.shutdown)
        if not make_bucket(self.port):
            raise RuntimeError("moto did not make the bucket")

    def stop(self) -> None:
        self._cleanup.close()


def _in_turn(turn, handler):
    def handle(*arguments, **options):
        with turn:
            return handler(*arguments, **options)

    return handle

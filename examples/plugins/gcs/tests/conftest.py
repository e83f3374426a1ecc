"""An imitation of the four requests of Cloud Storage's XML API that a mailbox makes."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

PAGE = 1000


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = urlsplit(self.path)
        bucket, _, key = unquote(parts.path[1:]).partition("/")
        with self.server.lock:
            if bucket != "bucket":
                status, body = error(404, "NoSuchBucket")
            elif key:
                status, body = self.on_object(key, data)
            else:
                status, body = 200, self.page(dict(parse_qsl(parts.query)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag(data or body))
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = answer

    def on_object(self, key, data):
        objects = self.server.objects
        if self.command == "PUT":
            if self.headers.get("x-goog-if-generation-match") == "0" and key in objects:
                return error(412, "PreconditionFailed")
            objects[key] = data
            self.server.written.add(key)
            return 200, b""
        if key not in objects:
            return error(404, "NoSuchKey")
        if self.command == "GET":
            return 200, objects[key]
        del objects[key]
        return 204, b""

    def page(self, query):
        objects = self.server.objects
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        keys = sorted(key for key in objects if key.startswith(prefix) and key > after)
        text = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size>"
            f"<ETag>{tag(objects[key])}</ETag><LastModified>2025-01-01T00:00:00Z</LastModified>"
            "</Contents>"
            for key in keys[:PAGE]
        )
        if len(keys) > PAGE:
            text += f"<NextContinuationToken>{escape(keys[PAGE - 1])}</NextContinuationToken>"
        return f"<ListBucketResult>{text}</ListBucketResult>".encode()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode()


def tag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


@pytest.fixture(autouse=True)
def cloud_storage(monkeypatch):
    """A server with one empty bucket, ``bucket``, and an account that needs no token."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.written, server.lock = {}, set(), threading.Lock()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
        account |= {"gcs_base_url": endpoint, "disable_oauth": True}
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        monkeypatch.setenv("GOOGLE_BASE_URL", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

"""A real S3 server for the tests, and a proxy in front of it that fails on request."""

import http.client
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import s3fs

from tests.support import free_port, wait_for

BUCKET = "bucket"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def server_command(folder, host, port):
    """SeaweedFS if CGNC_TEST_WEED or the PATH has it, and moto otherwise."""
    if weed := os.environ.get("CGNC_TEST_WEED") or shutil.which("weed"):
        ports = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        s3 = ["-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        quiet = ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
        return [weed, "server", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}", *ports, *s3, *quiet]
    return [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)]


@contextmanager
def server(folder):
    """Yields the port."""
    port = free_port()
    process = subprocess.Popen(
        server_command(folder, "127.0.0.1", port),
        cwd=folder,
        env=os.environ | CREDENTIALS,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_for(lambda: _answers(port))
        key, secret = CREDENTIALS["AWS_ACCESS_KEY_ID"], CREDENTIALS["AWS_SECRET_ACCESS_KEY"]
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "client_kwargs": {"region_name": "us-east-1"}}
        s3fs.S3FileSystem(key=key, secret=secret, **options).call_s3("create_bucket", Bucket=BUCKET)
        yield port
    finally:
        process.kill()
        process.wait()


def _answers(port):
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
        connection.request("GET", "/")
        return connection.getresponse().status < 500
    except OSError:
        return False


class Proxy(ThreadingHTTPServer):
    """`faults` lists (method, part of the path, "error" or "cut" or "lost reply"), each used once.

    With `prefix`, it answers as AWS does to keys whose policy allows that prefix alone.
    """

    daemon_threads = True

    def __init__(self, upstream, host="127.0.0.1", port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.host, self.prefix, self.ignores_conditions = host, None, False
        self.upstream, self.faults, self.lock, self.bytes_sent = upstream, [], threading.Lock(), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take_fault(self, method, path):
        with self.lock:
            for fault in self.faults:
                if fault[0] == method and fault[1] in path:
                    self.faults.remove(fault)
                    return fault[2]
        return None

    def forbids(self, path):
        """Whether the request names a key outside the prefix, or lists one."""
        url = urlsplit(path)
        key = unquote(url.path).removeprefix(f"/{BUCKET}").removeprefix("/")
        return bool(self.prefix) and not (key or parse_qs(url.query).get("prefix", [""])[0]).startswith(self.prefix)

    def handle_error(self, request, client_address):
        """Clients that are killed reset their connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        fault, length = self.server.take_fault(self.command, self.path), int(self.headers.get("Content-Length", 0))
        if fault == "cut" and length:
            self.rfile.read(length // 2)
            self.close_connection = True
            return
        body = self.rfile.read(length)
        if fault == "error":
            status, headers, content = _error(500, "InternalError")
        elif self.server.forbids(self.path):
            status, headers, content = _error(403, "AccessDenied")
        else:
            status, headers, content = self.ask_upstream(body)
        if status == 404 and self.server.prefix:  # Only keys that may list the whole bucket learn what is missing.
            status, headers, content = _error(403, "AccessDenied")
        self.close_connection = fault in ("cut", "lost reply")
        if fault == "lost reply":
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(content)
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    def ask_upstream(self, body):
        left_out = ["expect", *["if-none-match"] * self.server.ignores_conditions]
        with closing(http.client.HTTPConnection(self.server.host, self.server.upstream)) as upstream:
            passed = {k: v for k, v in self.headers.items() if k.lower() not in left_out}
            upstream.request(self.command, self.path, body, passed)
            reply = upstream.getresponse()
            content = reply.read()
        headers = [(k, v) for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
        headers += [("Content-Length", str(len(content)))] * (reply.getheader("Content-Length") is None)
        return reply.status, headers, content

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay


def _error(status, code):
    content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return status, [("Content-Length", str(len(content)))], content


if __name__ == "__main__":  # In another network namespace: HOST PORT OWN_PORT PREFIX.
    Proxy(int(sys.argv[2]), sys.argv[1], int(sys.argv[3])).prefix = sys.argv[4]
    threading.Event().wait()

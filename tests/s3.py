"""A real S3 server for the tests, and a proxy in front of it that fails on request."""

import http.client
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
    """`faults` lists (method, part of the path, "error" or "cut" or "lost reply"), each used once."""

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.faults, self.lock, self.bytes_sent = upstream, [], threading.Lock(), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take_fault(self, method, path):
        with self.lock:
            for fault in self.faults:
                if fault[0] == method and fault[1] in path:
                    self.faults.remove(fault)
                    return fault[2]
        return None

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
            status, content = 500, b"<Error><Code>InternalError</Code><Message>made to fail</Message></Error>"
            headers = [("Content-Length", str(len(content)))]
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            reply = upstream.getresponse()
            status, content = reply.status, reply.read()
            headers = [(k, v) for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
            headers += [("Content-Length", str(len(content)))] * (reply.getheader("Content-Length") is None)
            upstream.close()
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

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

"""What an embedded Ray runs to start a worker. It asks `fork_server.py` for one, and lives as long as that does."""

import json
import os
import socket
import sys
from contextlib import suppress

SERVER_VARIABLE, OTHERWISE_VARIABLE = "CGNC_FORK_SERVER", "CGNC_RAYS_WORKER_STARTER"


def main() -> None:
    with socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        server.connect(os.environ[SERVER_VARIABLE])
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        server.sendall(json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b"\n")
        if server.recv(1):  # The worker has started.
            server.recv(1)  # It says nothing more, so this returns when it ends.
            return
    # The server has refused or is gone, as when memory ran out, so the worker starts in Ray's own way.
    os.execv(sys.executable, [sys.executable, os.environ[OTHERWISE_VARIABLE], *sys.argv[1:]])


if __name__ == "__main__":
    main()

"""Start an embedded Ray's workers as forks of one process that has done their imports.

A job has up to eight workers and helpers, and each would spend seconds on importing Ray Data, torch and timm.
Ray starts `fork_client.py` in place of a worker, and that asks this server for a fork.
"""

import gc
import json
import os
import runpy
import socket
import socketserver
import sys
import tempfile
import threading
from importlib import import_module

MODULES = ("ray.data", "ray.train", "pipeline.generation.worker", "pipeline.training.worker")
"""None may start CUDA or run a torch operator as it is imported: neither works again after a fork."""


class _Fork(socketserver.StreamRequestHandler):
    """Runs in the new process, and makes it the worker that Ray asked for."""

    def handle(self) -> None:
        import numpy as np
        import torch

        from pipeline.runtime import ray_private

        if torch.cuda._is_in_bad_fork():  # An import has started CUDA after all.
            return
        self.server.socket.close()  # type: ignore[attr-defined]
        os.setpgid(0, 0)  # Ray ends a worker's whole process group.
        for number, stream in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        arguments, environment = json.loads(self.rfile.readline())
        self.request.sendall(b"\n")
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        np.random.seed()
        torch.default_generator.seed()
        threading.Thread(target=self._end_with_client, daemon=True).start()
        sys.argv = ray_private.apply_runtime_environment(arguments)
        runpy.run_path(sys.argv[0], run_name="__main__")

    def _end_with_client(self) -> None:
        self.request.recv(1)
        os._exit(1)


class _Server(socketserver.ForkingUnixStreamServer):
    max_children = request_queue_size = 4096


def main(address: str, *more_modules: str) -> None:
    server = _Server(address, _Fork)  # Clients wait in its queue during the imports.
    gc.disable()
    for name in (*MODULES, *more_modules):
        import_module(name)
    gc.freeze()  # A collection in a fork would write to every object, and so copy all their pages.
    gc.enable()
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])

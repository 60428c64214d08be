"""Clean up after an embedded Ray, also when the driver was killed.

Run as `python janitor.py RAY_FOLDER SCRATCH_FOLDER FORK_SERVER_ADDRESS`, with a pipe from the driver as its input.
Ray's agents and the fork server would otherwise outlive a killed driver.
"""

import os
import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str, scratch: str, fork_server: str) -> None:
    sys.stdin.readline()
    session = f"{os.path.realpath(folder)}/ray/session_"
    for process in psutil.process_iter(["cmdline"]):
        if process.pid == os.getpid():  # It names the server's address too.
            continue
        command = process.info["cmdline"] or [""]
        with suppress(psutil.Error):
            # Ray's agents and workers retitle themselves. What shows them to be ours is a log in our private folder.
            if fork_server in command or (
                command[0].startswith("ray::") and any(file.path.startswith(session) for file in process.open_files())
            ):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Clean up after an embedded Ray, also when the driver was killed.

Run as `python janitor.py RAY_FOLDER SCRATCH_FOLDER`, with a pipe from the driver as its input. Ray's agents would
otherwise outlive a killed driver by minutes.
"""

import os
import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str, scratch: str) -> None:
    sys.stdin.readline()
    session = f"{os.path.realpath(folder)}/ray/session_"
    for process in psutil.process_iter(["cmdline"]):
        # Ray's agents and workers retitle themselves, so what shows them to be ours is a log in our private folder.
        if "".join(process.info["cmdline"] or ()).startswith("ray::"):
            with suppress(psutil.Error):
                if any(file.path.startswith(session) for file in process.open_files()):
                    process.kill()
    shutil.rmtree(folder, ignore_errors=True)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

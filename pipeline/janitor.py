"""Clean up after an embedded Ray, also when the driver was killed.

Run as `python janitor.py FOLDER`, with a pipe from the driver as its input. Ray's agents would otherwise outlive a
killed driver by minutes.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str) -> None:
    sys.stdin.readline()
    # Only this Ray's processes have its private session folder among their arguments.
    session = f"{folder}/ray/session_"
    for process in psutil.process_iter(["cmdline"]):
        if any(session in argument for argument in process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                for member in [*process.children(recursive=True), process]:
                    member.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])

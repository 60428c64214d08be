"""python -m benchmarks [NAME ...]"""

import platform
import re
import sys
from importlib import import_module
from pathlib import Path

# `network` needs only what cgnc/ needs, so it runs on a bare GPU machine.
NAMES = ["network", "generate", "victims", "start_up", "interfaces", "scale", "queries", "inputs", "feeding"]

cpuinfo = Path("/proc/cpuinfo")
cpu = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
print(f"CPU: {cpu[1] if cpu else platform.processor()}")
for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"There is no benchmark {name!r}. There are {', '.join(NAMES)}.")
    print(f"\n{name}", flush=True)
    import_module(f"benchmarks.{name}").main()

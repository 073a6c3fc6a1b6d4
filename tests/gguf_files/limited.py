"""Run as a program: opens each file of a folder under a cap on memory, and prints the outcomes as JSON."""

import json
import re
import resource
import signal
import sys
import time
from pathlib import Path

import torch

from tilewright.integrations.gguf import from_gguf, load

HEADROOM = 128 << 20


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def outcome(path):
    """A file of model... is opened as one. Any error but ValueError ends the program, and so does a hang."""
    signal.alarm(60)
    # The map of the file counts as data, although it takes no memory.
    cap = status("VmData") + path.stat().st_size + HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    print(path.name, file=sys.stderr)
    error, before, start = None, status("RssAnon"), time.process_time()
    try:
        _result = (from_gguf if path.name.startswith("model") else load)(path)
    except ValueError as refusal:
        error = str(refusal)
    return {"error": error, "seconds": time.process_time() - start, "held": status("RssAnon") - before}


if __name__ == "__main__":
    torch.set_num_threads(1)  # each thread's stack would count against the cap
    folder = Path(sys.argv[1])
    from_gguf(folder / "model intact")  # imports come before the cap
    print(json.dumps({path.name: outcome(path) for path in sorted(folder.iterdir())}))

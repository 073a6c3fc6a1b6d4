"""Runs one of compute-sanitizer's tools over the calls, in several processes, past any that crashes or hangs."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from tests.sanitizer.findings import Findings, Reader
from tests.sanitizer.launch import BEGINS, RAISED, as_seen_by, stops
from tests.sanitizer.tour import TOUR

_OURS = ["--kernel-name", "kns=tilewright"]
_BARRIERS = ["--num-cuda-barriers", "128"]  # its own guess can be too low, which ends the check
# CUTLASS stores its tensor maps by an atomic exchange, and drops the old value. The reports would use up the limit.
_NOT_TENSOR_MAPS = ["--kernel-name-exclude", "kns=PointerArray"]
TOOL_OPTIONS = {
    "memcheck": [*_OURS, "--padding", "256", "--report-api-errors", "no", "--destroy-on-device-error", "kernel"],
    "racecheck": [*_OURS, *_BARRIERS, "--racecheck-num-workers", "2"],
    # It must see torch's kernels too, to know what they wrote.
    "initcheck": [*_NOT_TENSOR_MAPS, "--check-api-memory-access", "no"],
    "synccheck": [*_OURS, *_BARRIERS],
}
MOST_LOG_LINES = 20_000


class ToolRun:
    def __init__(self, tool, options, deadline):
        self.tool, self.options, self.deadline = tool, options, deadline
        self.stops = stops(tool, options.random_cases, options.match)
        self.tour = [as_seen_by(tool, stop) for stop in TOUR]
        self.findings, self.seconds, self.log = Findings(), {}, []

    def command(self, first, step, port):
        # Each process needs ports of its own, and longer to start than the sanitizer waits by default.
        shared = ["--port", port, "--launch-timeout", 0, "--show-backtrace", "device", "--print-limit", 200]
        program = [sys.executable, "-m", "tests.sanitizer.launch", self.options.random_cases, first, step]
        words = [self.options.sanitizer, "--tool", self.tool, *shared, *TOOL_OPTIONS[self.tool], *program]
        return [*map(str, words), self.tool, self.options.match]

    def run_share(self, first, step, port):
        while first is not None and first < len(self.stops) and time.monotonic() < self.deadline:
            last = self.run_process(first, step, port)
            first = None if last is None else last + step

    def run_process(self, first, step, port):
        """Returns the last call that began."""
        process = subprocess.Popen(
            self.command(first, step, port),
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # each tensor is then an allocation
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        reader, others, index, began = Reader(self.findings), deque(maxlen=3), None, time.monotonic()

        def watch():
            while process.poll() is None:
                now = time.monotonic()
                if now > self.deadline or (index is not None and now - began > self.options.patience):
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                time.sleep(0.2)

        threading.Thread(target=watch, daemon=True).start()
        for line in process.stdout:
            if line.startswith(BEGINS):
                if index is not None:
                    self.seconds[index] = time.monotonic() - began
                index, began = int(line.split()[1]), time.monotonic()
                others.clear()
                continue
            call = "none" if index is None else str(self.stops[index])
            reader.take(line, call)
            if line.startswith(RAISED):
                self.findings.add([line.strip()], call)
            others.append(line.strip())
            if len(self.log) < MOST_LOG_LINES:
                self.log.append(f"[{index}] {line[:700].rstrip()}\n")
        reader.finish()

        status = process.wait()
        if status == 0 and index is not None:
            self.seconds[index] = time.monotonic() - began
        elif time.monotonic() < self.deadline:
            reason = "hung" if status == -signal.SIGKILL else "ended early"
            self.findings.add([f"The process {reason}", *others], "none" if index is None else str(self.stops[index]))
        return index

    @property
    def unfinished(self):
        """Of the tour. The further calls just fill the time that is left."""
        return [stop for index, stop in enumerate(self.stops) if index not in self.seconds and stop in self.tour]

    def __str__(self):
        tour = sum(stop in self.tour for stop in self.stops)
        done = tour - len(self.unfinished)
        lines = [
            f"{self.tool}: {done} of the tour's {tour} calls, "
            f"{len(self.seconds) - done} of {len(self.stops) - tour} further ones, {len(self.findings)} findings"
        ]
        if self.unfinished:
            lines.append(f"  not finished: {', '.join(dict.fromkeys(stop.operator for stop in self.unfinished))}")
        for index in sorted(self.seconds, key=self.seconds.get)[-1:]:
            lines.append(f"  slowest, at {self.seconds[index]:.1f} s: {self.stops[index]}")
        return "\n".join([*lines, str(self.findings)]).rstrip()

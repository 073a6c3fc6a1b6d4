"""Groups compute-sanitizer's reports, of which one fault can make thousands."""

import re
from dataclasses import dataclass, field

from tests.sanitizer.kernels import template_of

PREFIX = "========="
_NO_REPORT = re.compile(r"COMPUTE-SANITIZER|(ERROR|RACECHECK) SUMMARY|Target application returned an error")
# These kernels ask cp.async for the part of a piece that lies in the tensor, and memcheck counts the whole piece.
_PARTIAL_COPY = re.compile(r"Invalid __global__ read .*(TensorCoreMma|CopyLoader).* is inside the nearest allocation")


@dataclass
class Finding:
    example: list
    count: int = 0
    calls: dict = field(default_factory=dict)  # an ordered set


class Findings(dict):
    """By the kind of report and the kernel."""

    def add(self, lines, call):
        kind = re.sub(r"0x[0-9a-f]+|\d+", "N", re.split(r" at |\(", lines[0])[0])
        finding = self.setdefault((kind, template_of(" ".join(lines))), Finding(lines))
        finding.count += 1
        finding.calls[call] = None

    def __str__(self):
        lines = []
        for (kind, kernel), finding in self.items():
            lines.append(f"  {finding.count} x {kind}" + (f" in {kernel}" if kernel else ""))
            lines.append(f"    {len(finding.calls)} calls, the first: {next(iter(finding.calls))}")
            lines += [f"    | {shortened(line)}" for line in finding.example[:4]]
        return "\n".join(lines)


def shortened(line):
    line = line.replace("tilewright::", "")
    return line if len(line) <= 200 else f"{line[:150]} ... {line[-45:]}"


class Reader:
    """Takes one process's output line by line. A report's further lines are indented."""

    def __init__(self, findings):
        self.findings, self.lines, self.call = findings, [], None

    def take(self, line, call):
        text = line.removeprefix(PREFIX).rstrip()
        if not line.startswith(PREFIX):
            return
        if not text.startswith("  "):
            self.finish()
            self.call = call
        if text and not _NO_REPORT.search(text):
            self.lines.append(text.strip())

    def finish(self):
        if self.lines and not _PARTIAL_COPY.match(" ".join(self.lines)):
            self.findings.add(self.lines, self.call)
        self.lines = []

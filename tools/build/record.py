"""Describes a build, for `python -m tilewright --info`."""

import json
import re
import subprocess
from importlib.metadata import version

from .settings import Settings, host_compiler

FILE = "_build.json"


def compiler_version(compiler: list[str]) -> str:
    """The first line of its answer that holds a version number."""
    printed = subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=False).stdout
    match = re.search(r".*\d\.\d.*", printed)
    return match[0] if match else "unknown"


def render(settings: Settings) -> str:
    facts = {"built with": f"{compiler_version(host_compiler())}; torch {version('torch')}"}
    if settings.gpu_compiler:
        facts["GPU compiler"] = compiler_version([settings.gpu_compiler])
        facts["GPU families"] = ", ".join(settings.families)
    return json.dumps(facts)

"""The build_ext command: runs ninja in build/<back end>, then copies the two binaries into the package."""

import shutil
import subprocess
from pathlib import Path

from setuptools.command.build_ext import build_ext

from . import ninja_file, record
from .settings import ROOT, read_settings


class NinjaBuild(build_ext):
    def run(self) -> None:
        try:
            settings = read_settings()
            print(f"tilewright: building the {settings}", flush=True)
            rules = ninja_file.render(settings)
        except ValueError as error:
            raise SystemExit(f"tilewright: {error}") from None
        folder = ROOT / "build" / settings.backend
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(rules)
        if subprocess.run(["ninja", "-C", folder, f"-j{settings.jobs}"], check=False).returncode:
            raise SystemExit("tilewright: the build failed; the compiler's errors are above")

        package = Path(self.get_ext_fullpath("tilewright._host")).parent
        package.mkdir(parents=True, exist_ok=True)
        for name in (ninja_file.LIBRARY, ninja_file.MODULE):
            # A new file, so that a process that has the old one mapped keeps running.
            (package / name).unlink(missing_ok=True)
            shutil.copy(folder / name, package / name)
        (package / record.FILE).write_text(record.render(settings))

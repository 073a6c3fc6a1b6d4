"""Where each release's interface and stored files are kept."""

from pathlib import Path

FOLDER = Path(__file__).with_name("releases")


def recorded(pattern):
    """The matching files of every release."""
    paths = sorted(FOLDER.glob(f"*/{pattern}"))
    assert paths, f"no release has {pattern}"
    return paths


def name_of(path):
    return path.relative_to(FOLDER).as_posix()

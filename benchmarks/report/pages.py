"""Fills the marked blocks of a Markdown page."""

import re
from pathlib import Path

from .results import ROOT

PERFORMANCE = ROOT / "docs/performance"
BLOCK = re.compile(r"^(<!-- generated: (\w+) -->\n).*?^(<!-- end -->)", re.S | re.M)


def filled(page: Path, blocks: dict[str, str]) -> str:
    """The page, with `blocks[name]` between each `<!-- generated: name -->` and the next `<!-- end -->`."""
    text = page.read_text()
    marked = [found[2] for found in BLOCK.finditer(text)]
    if sorted(marked) != sorted(blocks):
        raise ValueError(f"{page} must mark each of the blocks {sorted(blocks)} once, got {sorted(marked)}")
    return BLOCK.sub(lambda found: found[1] + blocks[found[2]] + found[3], text)

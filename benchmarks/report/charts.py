"""A chart that is drawn again only when its data change."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Chart:
    """The PNG holds a digest of the data, since its other bytes vary with matplotlib's version and fonts."""

    path: Path
    data: Any  # all that `draw` reads, in JSON's types
    draw: Callable[[Any, Any], None]  # takes an empty figure and the data

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.data).encode()).hexdigest()

    def is_current(self) -> bool:
        return self.path.exists() and self.digest().encode() in self.path.read_bytes()

    def save(self) -> None:
        from matplotlib import style  # only drawing needs it
        from matplotlib.figure import Figure

        with style.context("default"):  # not the user's own
            figure = Figure(layout="constrained", dpi=100)
            self.draw(figure, self.data)
            figure.savefig(self.path, metadata={"Software": None, "Data": self.digest()})

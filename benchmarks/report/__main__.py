"""Rewrites the tables and charts of the README and of docs/ from benchmarks/results."""

import argparse

from .contents import CHARTS, PAGES
from .results import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--redraw", action="store_true", help="draw the charts even if their data are unchanged")
    args = parser.parse_args()
    # All are rendered first, so that a fault in one leaves no mixture of two runs.
    texts = {page.PAGE: page.rendered_page() for page in PAGES}
    charts = [make() for make in CHARTS]
    for path, text in texts.items():
        if text != path.read_text():
            path.write_text(text)
            print(f"wrote {path.relative_to(ROOT)}")
    for chart in charts:
        if args.redraw or not chart.is_current():
            chart.save()
            print(f"drew {chart.path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()

"""The generator of the docs' figures."""

import json
import shutil
from dataclasses import replace

import pytest

from benchmarks.report import gemm, overview, results, speed_ups
from benchmarks.report.charts import Chart
from benchmarks.report.contents import CHARTS, PAGES
from benchmarks.report.pages import BLOCK, filled
from benchmarks.report.results import ROOT, Comparison
from benchmarks.report.tables import factor

STALE = "stale: run python -m benchmarks.report"


@pytest.mark.parametrize("report", PAGES, ids=lambda report: report.__name__.rpartition(".")[2])
def test_pages_show_the_committed_results(report):
    assert report.PAGE.read_text() == report.rendered_page(), STALE


@pytest.mark.parametrize("make", CHARTS, ids=lambda make: make.__module__.rpartition(".")[2])
def test_charts_show_the_committed_results(make):
    assert make().is_current(), STALE


def test_every_page_with_a_generated_block_has_a_generator():
    marked = {page for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if BLOCK.search(page.read_text())}
    assert marked == {report.PAGE for report in PAGES}


def test_a_slower_result_reaches_its_page_the_losses_and_the_chart(tmp_path, monkeypatch):
    shutil.copytree(results.RESULTS, tmp_path, dirs_exist_ok=True)
    run = results.read("h100", "gemm")
    row = next(row for row in run["results"] if row["case"] == "gemm/aifb/fp32/fwd")
    row |= {"us": 390.0, "peers": {"torch.mm loop": 780.0}}
    (tmp_path / "h100/gemm.json").write_text(json.dumps(run))
    monkeypatch.setattr(results, "RESULTS", tmp_path)

    assert "| aifb/fp32/fwd | 390.0 |" in gemm.rendered_page()
    assert "| gemm/aifb/fp32/fwd | 390.0 | pyg-lib (stated baseline) | 195.0 | 0.500x |" in overview.losses_table(
        "h100"
    )
    assert "stated" not in overview.losses_table("cpu")
    assert not speed_ups.chart().is_current()


def test_losses_name_the_fastest_peer_and_start_with_the_worst():
    close, far, farther = Comparison("a", 10, "x", 9.99), Comparison("b", 10, "x", 8), Comparison("b", 10, "y", 5)
    won, drawn = Comparison("a", 10, "y", 20), Comparison("c", 10, "x", 10)
    assert overview.losses([close, won, far, farther, drawn]) == [farther, close]


def test_factors_have_three_digits():
    assert list(map(factor, [0.9964, 1.414, 32.53, 126.1])) == ["0.996x", "1.41x", "32.5x", "126x"]


def test_filling_keeps_the_prose_and_needs_each_block(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- generated: one -->\nold\n<!-- end -->\nAfter\n")
    assert filled(page, {"one": "a\\_b\n"}) == "Before\n<!-- generated: one -->\na\\_b\n<!-- end -->\nAfter\n"
    for blocks in ({}, {"one": "", "two": ""}):
        with pytest.raises(ValueError, match="must mark each of the blocks"):
            filled(page, blocks)


def test_a_saved_chart_is_current_until_its_data_change(tmp_path):
    chart = Chart(tmp_path / "chart.png", [1, 2], lambda figure, data: None)
    assert not chart.is_current()
    chart.save()
    assert chart.is_current() and not replace(chart, data=[1, 3]).is_current()

"""The Markdown pages: their Python examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import tilewright

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def examples():
    """Each block marked `python`. One marked `py` is a fragment, which cannot run alone."""
    for page in PAGES:
        text = page.read_text()
        for block in FENCED.finditer(text):
            if block[1] == "python":
                line = text.count("\n", 0, block.start(2))
                # The empty lines make a traceback point into the page.
                yield pytest.param(page, "\n" * line + block[2], id=f"{page.relative_to(ROOT)}:{line + 1}")


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link or image, other than those to the web."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def broken_links(page):
    return [
        (file, anchor) for file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize(("page", "code"), list(examples()))
def test_example_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {})


def test_links_resolve():
    assert {page: broken for page in PAGES if (broken := broken_links(page))} == {}


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## The `a_b(x)` call\n```sh\n# comment\n```\n`f[0](x)` [web](https://example.org) [good](#the-a_bx-call)\n"
        "[`code`](page.md#comment) ![image](gone.png)\n"
    )
    assert broken_links(page) == [(page, "comment"), (tmp_path / "gone.png", "")]


def test_every_public_name_is_documented():
    code = " ".join(re.findall(r"`[^`]*`", "".join(prose(page) for page in ROOT.glob("docs/*.md"))))
    assert {*tilewright.__all__, *tilewright.nn.__all__} - set(re.findall(r"\w+", code)) == set()

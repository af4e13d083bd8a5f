"""Every Python block of the manual and the README runs, and the manual lists every public name.

The blocks of a page run in order, in one namespace and an empty folder.
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from markdown_it import MarkdownIt

import pymc_infoplan as ip

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_PYTHON = {"bash", "text", "{eval-rst}", "{toctree}"}
ELSEWHERE = {"bambi.md"}
"""Run by the tests of an optional package, which go on from its results."""


def blocks(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [token for token in tokens if token.type in ("fence", "code_block")]


def python_blocks(page):
    return [block for block in blocks(page) if block.info == "python"]


def run_page(page):
    names = {"__name__": "__main__"}
    for block in python_blocks(page):
        padding = "\n" * (block.map[0] + 1)  # so that a traceback gives the page's own line
        exec(compile(padding + block.content, page, "exec"), names)
    plt.close("all")
    return names


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def tutorial_finds_the_ld50(names):
    ld50 = names["planner"].posterior("ld50")
    assert names["record"].reason == "precision"
    assert abs(ld50.mean() + 0.15) < 3 * ld50.std() < 0.125


def targets_finds_the_true_rival(names):
    assert names["planner"].model_probabilities["hyperbolic"] > 0.99


def studies_takes_the_filled_rows(names):
    assert (len(names["planner"].history), len(names["planner"].pending)) == (3, 1)
    assert names["study"].ask().action == {"subject": "Cy", "hour": 4}


CLAIMS = {
    "tutorial.md": tutorial_finds_the_ld50,
    "targets.md": targets_finds_the_true_rival,
    "studies.md": studies_takes_the_filled_rows,
}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_blocks(page) and page.name not in ELSEWHERE],
    ids=page_id,
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(page)
    if page.name in CLAIMS:
        CLAIMS[page.name](names)


def test_no_python_block_goes_by_another_name():
    kinds = {(page_id(page), block.info) for page in PAGES for block in blocks(page)}
    assert not {kind for kind in kinds if kind[1] not in {"python", *NOT_PYTHON}}


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert set(re.findall(r"\.\. auto\w+:: (?:pymc_infoplan\.)?(\w+)", page)) == set(ip.__all__)

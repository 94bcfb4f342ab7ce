import re
from pathlib import Path

import pytest

import fxcast
from fxcast import pipeline
from fxcast.torch_internals import backends
from tests.project.test_layout import LAYERS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


@each_page
def test_named_paths_exist(page):
    folders = r"(?:fxcast|tests|benchmarks|examples|docs|\.ci)"
    paths = re.findall(rf"(?<![\w/]){folders}/(?:[\w./-]*\w)?", read(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_readme_links_to_every_page():
    assert [x.name for x in PAGES[1:] if f"](docs/{x.name})" not in read(PAGES[0])] == []


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("Layout", [name for name in LAYERS if not name.startswith("__")]),
        ("Passes", [step.__name__ for step in (*pipeline.PLANNING, *pipeline.REWRITING)]),
    ],
)
def test_architecture_lists_the_parts_and_the_passes_in_order(heading, expected):
    section = read(ROOT / "docs" / "architecture.md").partition(f"## {heading}\n")[2]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    first_column = " ".join(row.split("|")[1] for row in table.splitlines())
    assert re.findall(r"`(\w+)[^`]*`", first_column) == expected


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", read(page), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(fxcast.amp.reset)
    if page.name == "calibration.md":
        # Inductor would take minutes over this model.
        monkeypatch.setattr(
            "fxcast.compilers.chosen_by", lambda *_: backends.lookup_backend("eager")
        )
    exec("\n".join(blocks(page)), {})
    products = [row for row in fxcast.report().rows if row.flops]
    assert products and all(row.planned_half or "pinned" in row.reason for row in products)


@pytest.mark.slow
def test_readme_shows_the_report_that_its_code_prints(capsys):
    exec(blocks(ROOT / "README.md")[-1], {})
    # The last column, whether `linear` is lowered, and the faster dtype depend on the CPU.
    printed = capsys.readouterr().out.splitlines()
    lines = [line[:40] for line in printed if not line.startswith(("lowered", "faster here"))]
    assert lines and all(line in read(ROOT / "README.md") for line in lines)

import re
from pathlib import Path

import pytest

import fxcast
from fxcast.torch_internals import backends

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(fxcast.amp.reset)
    if page.name == "calibration.md":
        # Inductor would take minutes over this model.
        monkeypatch.setattr("fxcast.backend._compiler", lambda *_: backends.lookup_backend("eager"))
    exec("\n".join(blocks(page)), {})
    products = [row for row in fxcast.report().rows if row.flops]
    assert products and all(row.planned_half or "pinned" in row.reason for row in products)


@pytest.mark.slow
def test_readme_shows_the_report_that_its_code_prints(capsys):
    exec(*blocks(ROOT / "README.md"), {})
    # The last column, and whether `linear` is lowered, depend on the CPU.
    lines = [line[:40] for line in capsys.readouterr().out.splitlines() if line[:7] != "lowered"]
    assert lines and all(line in (ROOT / "README.md").read_text() for line in lines)

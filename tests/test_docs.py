"""The manual's code runs, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot
import pytest

import dimfold

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if PYTHON_BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        blank_lines = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback names the line of the page
        exec(compile(blank_lines + block[1], page, "exec"), namespace)
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`]*`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", dimfold.__all__)
def test_the_api_page_has_every_name_with_its_true_signature(name):
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    if name.endswith(("Error", "Result")):
        assert f"`{name}`" in text
        return
    (written,) = re.findall(rf"^{name}\((.*?)\)$", text, re.MULTILINE | re.DOTALL)
    documented = eval(
        f"lambda {' '.join(written.split())}: 0".replace("...", "n_threads=None, max_memory=None, progress=False")
    )

    def defaults(function):
        return [(key, parameter.default) for key, parameter in inspect.signature(function).parameters.items()]

    assert defaults(documented) == defaults(getattr(dimfold, name))

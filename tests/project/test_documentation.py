"""Checks the manual: Python examples run, IR examples match the passes, and links resolve."""

import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import pairwise
from textwrap import dedent

import pytest
from support.paths import REPOSITORY_ROOT

from memplan.cli import opt
from memplan.passes import ALL_PASSES

SOURCE_DIRECTORIES = ("memplan", "dialects", "passes")
README = REPOSITORY_ROOT / "README.md"
PAGES = [
    README,
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    *sorted((REPOSITORY_ROOT / "docs").rglob("*.md")),
]


def get_page_id(page):
    return page.relative_to(REPOSITORY_ROOT).as_posix()


def extract_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def read_prose(page):
    """Returns the text of `page` without its fenced code blocks."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def extract_links(page):
    """Returns the target file and the anchor (or "") of each relative link in `page`."""
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def extract_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "python")], ids=get_page_id
)
def test_python_examples_run(page):
    code = "\n".join(extract_code_blocks(page, "python"))
    if re.search(r"^(import|from) torch\b", code, re.MULTILINE) and not find_spec("torch"):
        pytest.skip("the example needs PyTorch, which the `test` extra does not install")
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


COMMAND_PREFIX = "// memplan-opt -p "
REWRITES = [
    pytest.param(before, *after.removeprefix(COMMAND_PREFIX).split("\n", 1), id=get_page_id(page))
    for page in PAGES
    for before, after in pairwise(extract_code_blocks(page, "mlir"))
    if after.startswith(COMMAND_PREFIX)
]


@pytest.mark.parametrize(("before", "pipeline", "after"), REWRITES)
def test_ir_example_matches_pass_output(before, pipeline, after, tmp_path, capsys):
    (tmp_path / "in.mlir").write_text(before)
    assert opt.main([str(tmp_path / "in.mlir"), "-p", pipeline]) == 0
    _, *lines, _ = capsys.readouterr().out.strip().splitlines(keepends=True)
    assert dedent("".join(lines)) == after != before


def test_every_pass_has_an_example():
    documented_passes = {rewrite.values[1].partition("{")[0] for rewrite in REWRITES}
    assert set(ALL_PASSES) - documented_passes == {"memplan-pipeline", "verify-memory-plan"}


def test_every_attribute_is_documented():
    source = "".join(
        path.read_text()
        for directory in SOURCE_DIRECTORIES
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
    )
    manual = "".join(page.read_text() for page in PAGES)
    names = set(re.findall(r'"(memory\.[a-z_]+)"', source))
    assert {name for name in names if not re.search(rf"{name}\b", manual)} == set()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_link_targets_and_anchors_exist(page):
    broken_links = [
        (target, anchor)
        for target, anchor in extract_links(page)
        if not target.exists() or (anchor and anchor not in extract_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_pages = {README.resolve(), *(target for target, _ in extract_links(README))}
    assert {page.resolve() for page in PAGES} - linked_pages == set()

"""The manual's examples run, each page in order, and its links lead somewhere."""

import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = {
    page: page.read_text("utf-8") for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            id=page.stem,
            marks=pytest.mark.ecosystem if page.stem == "libraries" else pytest.mark.slow,
        )
        for page, text in PAGES.items()
        if EXAMPLE.search(text) and page not in (README, TUTORIAL)
    ],
)
@pytest.mark.kernel_group("docs")
def test_examples(page, shared_kernel, request):
    if page.stem == "libraries":
        request.getfixturevalue("only_loopback")
    for example in EXAMPLE.findall(PAGES[page]):
        printed = shared_kernel.run(example)
        assert printed.count("nbsafeloader: ") == ("fallback = True" in example), printed
        shared_kernel.run("%config NBSafeLoader.fallback = None")


@pytest.mark.slow
def test_the_readme_shows_the_error_and_its_fix(new_kernel):
    kernel = new_kernel(prelude=False, extension=False)
    [cell] = re.findall(r"^```py\n(.*?)^```", PAGES[README], re.MULTILINE | re.DOTALL)
    [fix] = EXAMPLE.findall(PAGES[README])
    failed = kernel.execute(cell)
    assert re.search(r"DataLoader worker \(pid.*\) exited unexpectedly", failed.error)
    assert "attribute 'MyDataset'" in failed.printed + kernel.log.read_text(errors="replace")
    kernel.run(fix)
    assert "[tensor([0]), tensor([10]), tensor([20]), tensor([30])]" in kernel.run(cell)


@pytest.mark.slow
def test_each_cell_of_the_tutorial_gives_or_raises_what_its_comment_says(new_kernel):
    kernel = new_kernel(prelude=False, extension=False)
    for cell in EXAMPLE.findall(PAGES[TUTORIAL]):
        if raises := re.search("# raises: (.*)", cell):
            assert raises[1] in kernel.fail(cell)
            continue
        outcome = kernel.execute(cell)
        assert not outcome.error and "nbsafeloader: " not in outcome.printed, outcome
        if gives := re.search("# gives: (.*)", cell):
            assert {"text/plain": gives[1]} in outcome.displays


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_links():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors_of(target), (page.name, path, anchor)


def test_the_code_that_internals_names_exists():
    text, package = PAGES[ROOT / "docs/internals.md"], ROOT / "nbsafeloader"
    for file in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text):
        assert [*package.rglob(file), *ROOT.glob(file)], file
    for name in re.findall(r"`((?:loaders|payload|processes|shim)\.[\w.]+)(?<!\.py)`", text):
        assert pkgutil.resolve_name(f"nbsafeloader.{name}")

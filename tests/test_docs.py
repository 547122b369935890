"""The docs agree with the code, and with one another."""

import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
from markdown_it import MarkdownIt

from docs import python_reference
from slidelake.lake import Lake

CHECKOUT = Path(__file__).parents[1]
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
FUNCTIONS = {name: thing for name, thing in python_reference.documented().items() if inspect.isfunction(thing)}


def links_and_anchors(page):
    """A page's links to files of the checkout, and its headings' anchors as GitHub makes them."""
    tokens = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    inline = [child for token in tokens for child in token.children or ()]
    targets = [
        child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")
    ]
    headings = [tokens[number + 1].content for number, token in enumerate(tokens) if token.type == "heading_open"]
    anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return [target for target in targets if "://" not in target], anchors


def test_every_link_and_anchor_exists_and_every_page_is_linked():
    parsed = {page: links_and_anchors(page) for page in PAGES}
    broken = []
    linked = set()
    for page, (links, _) in parsed.items():
        for link in links:
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in parsed[target][1]):
                broken.append(f"{page.relative_to(CHECKOUT)}: {link}")
    assert broken == []
    assert set(CHECKOUT.glob("docs/**/*.md")) - linked == set()


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_guide_to_the_code_names_exist(page):
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (CHECKOUT / page).read_text("utf-8"))
    roots = [CHECKOUT / "platform" / "slidelake", CHECKOUT]
    assert names
    assert [name for name in names if not any((root / name).exists() for root in roots)] == []


def test_the_architecture_s_walks_visit_no_file_twice():
    steps = re.findall(r"^\| \d+ \| `(.+?)` \|", (CHECKOUT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE)
    assert len(steps) == len(set(steps)) > 0


def test_the_python_reference_is_up_to_date():
    is_current = python_reference.PAGE.read_text("utf-8") == python_reference.page_text()
    assert is_current, "Run `python docs/python_reference.py`."


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_gives_each_parameter_and_the_result(name):
    signature = inspect.signature(FUNCTIONS[name])
    sections = python_reference.sections(FUNCTIONS[name])
    described = re.findall(r"\w+", " ".join(python_reference.entries(sections.get("Parameters", ""))))
    assert described == [parameter for parameter in signature.parameters if parameter != "self"]
    assert ("Returns" in sections) == (signature.return_annotation != "None")
    assert f"{name}(" in sections["Examples"]


def test_the_examples_fit_the_signatures():
    lake = mock.create_autospec(Lake, instance=True)
    for name, function in FUNCTIONS.items():
        for line in python_reference.sections(function)["Examples"].splitlines():
            if "lake." in line and name != "slidelake.open":
                exec(line.removeprefix(">>> "), {"lake": lake})
    assert {f"lake.{call[0]}" for call in lake.method_calls} == FUNCTIONS.keys() - {"slidelake.open"}

"""Every example in the README and the manual runs."""

import importlib.util
import re

import pytest
from support.pages import PAGES, ROOT, examples, run_example


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    namespace, missing = {"__name__": "__main__"}, set()
    for example in examples(page):
        if "careamics" in example.needs:  # `make test-careamics` runs these.
            continue
        absent = {name for name in example.needs - {"s3"} if not importlib.util.find_spec(name)}
        missing |= absent
        if "s3" in example.needs:
            for name, value in request.getfixturevalue("s3").environment.items():
                monkeypatch.setenv(name, value)
        if not absent:
            run_example(example, namespace)
    if missing:
        pytest.skip(f"some examples need {', '.join(sorted(missing))}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []

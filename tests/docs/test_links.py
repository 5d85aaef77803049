"""Every link within the repository leads somewhere, and every page can be found."""

import pytest

from tests.docs.pages import PAGES, anchors, relative_links


def resolves(page, link):
    file, _, fragment = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not fragment or fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    assert [x for x in relative_links(PAGES[page]) if not resolves(PAGES[page], x)] == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`\n# A b\n```sh\n# c\n```\n[1](#a-b) [2](page.md#a-b-1) [3](#c) [4](d.md)"
    )
    assert [resolves(page, x) for x in relative_links(page)] == [True, True, False, False]


def test_the_readme_lists_every_page():
    table = PAGES["README.md"].read_text("utf-8").partition("\n## Manual")[2]
    assert [page for page in PAGES if f"(docs/{page})" not in table] == ["README.md"]

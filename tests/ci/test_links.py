"""The manual's links lead somewhere, and so do the sources' mentions of its pages."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
SOURCE_FOLDERS = ("kvstore", "eviction", "tbe", "bench")
SOURCE_SUFFIXES = {".c", ".h", ".cu", ".cuh", ".py", ".sh"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


class Links(unittest.TestCase):
    def test_every_link_has_its_file_and_heading(self):
        found = [(page, link) for page in [*ROOT.glob("*.md"), *MANUAL] for link in links(page)]
        broken = [f"{page.name}: {link}" for page, link in found if not leads_somewhere(page, link)]
        self.assertTrue(found)
        self.assertFalse(broken, "\n".join(broken))

    def test_the_readme_links_every_page(self):
        linked = {ROOT / link for link in links(ROOT / "README.md")}
        self.assertEqual(set(MANUAL) - linked, set())

    def test_the_sources_name_only_pages_that_exist(self):
        named = {
            ROOT / name
            for folder in SOURCE_FOLDERS
            for file in (ROOT / folder).rglob("*")
            if file.suffix in SOURCE_SUFFIXES
            for name in re.findall(r"docs/[\w-]+\.md", file.read_text())
        }
        self.assertTrue(named)
        self.assertEqual(named - set(MANUAL), set())


if __name__ == "__main__":
    unittest.main()

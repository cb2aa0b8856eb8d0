"""MkDocs hooks that make a link to a file outside `docs/` work on the site, as it does in the repository."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
UPWARD_LINK = re.compile(r"(?<=\]\()\.\./[^)#]+(?=\))")


def _outside(page: str, link: str) -> str | None:
    """The link's path in the repository, if it leaves the docs for a file that exists."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page), link))
    return path if not path.startswith("docs/") and (ROOT / path).is_file() else None


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a listing of each such file."""
    linked = {
        _outside(page.src_uri, link)
        for page in files.documentation_pages()
        for link in UPWARD_LINK.findall(page.content_string)
    }
    for path in sorted(filter(None, linked)):
        language, text = Path(path).suffix[1:], (ROOT / path).read_text(encoding="utf-8")
        listing = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n````{language}\n{text}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=listing))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def to_listing(link: re.Match[str]) -> str:
        here = page.file.src_uri
        path = _outside(here, link[0])
        return posixpath.relpath(f"source/{path}.md", posixpath.dirname(here) or ".") if path else link[0]

    return UPWARD_LINK.sub(to_listing, markdown)

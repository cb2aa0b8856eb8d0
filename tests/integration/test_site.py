"""The site that `make docs` builds. Set SCREENSHOT to a path to keep a picture of a search."""

import os
import shutil
import sys
from html.parser import HTMLParser
from urllib.parse import urldefrag

import pytest

from tests.support.helpers import ROOT
from tests.support.other_programs import output
from tests.support.servers import free_port, serving

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    output(sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder, cwd=ROOT)
    return folder


class Targets(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.ids = [], {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("href", "src") and ":" not in value]
        self.ids |= {value for name, value in attributes if name == "id"}


def test_no_link_of_the_site_is_broken(site):
    pages = {path: Targets(path) for path in site.rglob("*.html") if path.name != "404.html"}
    assert site / "source/examples/docking.py.html" in pages
    for path, page in pages.items():
        for file, anchor in map(urldefrag, page.links):
            target = (path.parent / file).resolve() if file else path
            assert target.exists() and (not anchor or anchor in pages[target].ids), (path, file, anchor)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_search_in_a_browser_leads_to_an_options_meaning(site):
    playwright = pytest.importorskip("playwright.sync_api")
    address, elsewhere = f"http://127.0.0.1:{(port := free_port())}", []
    line = ["http.server", "--bind", "127.0.0.1", "--directory", str(site), str(port)]
    with serving(line, port), playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        page.route(
            lambda url: not url.startswith(address),
            lambda route: elsewhere.append(route.request.url) or route.abort(),
        )
        page.goto(address)
        page.get_by_role("textbox", name="Search").press_sequentially("gae_lambda")
        (result := page.locator(".md-search-result__link[href*='model-options'][href$='#ppo']")).wait_for()
        if path := os.environ.get("SCREENSHOT"):
            page.screenshot(path=path)
        result.click()
        assert "0.95" in page.get_by_role("row", name="--model.gae_lambda").inner_text()
    assert not elsewhere

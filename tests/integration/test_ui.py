"""A bare `mlflow ui` in a real browser. Set SCREENSHOT to a path to keep a picture of the curves."""

import contextlib
import os
import re
import shutil

import pytest

from tests.support.helpers import command
from tests.support.servers import free_port, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]


@contextlib.contextmanager
def mlflow_ui():
    port = free_port()
    with serving(["mlflow", "ui", "--port", str(port), "--workers", "1"], port):  # No store is named.
        yield f"http://127.0.0.1:{port}"


def test_a_bare_mlflow_ui_shows_the_default_runs_curves_and_artifacts(capsys):
    playwright = pytest.importorskip("playwright.sync_api")
    command("fit")
    (printed,) = re.findall(r"http://127.0.0.1:5000(\S+)", capsys.readouterr().out)
    with mlflow_ui() as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1200, "height": 1050})
        page.set_default_timeout(60_000)
        # Only our server, and not its chat panel, which looks for language models.
        page.route(
            lambda url: not url.startswith(address) or "/assistant" in url, lambda route: route.abort()
        )

        page.goto(address)
        page.get_by_role("button", name="Close", exact=True).click()
        page.get_by_role("button", name="Model training").click()
        page.get_by_role("link", name="lightning_rl").first.click()
        page.get_by_role("link", name="ppo-cartpole").first.click()
        page.get_by_role("tab", name="Model metrics").click()
        search = page.get_by_role("searchbox", name="Search metric charts")
        assert printed in page.url
        search.fill("eval/return(_min|_max)?$|train/(entropy|kl|explained_variance)")
        page.get_by_role("heading", name="entropy").wait_for()
        page.locator(".js-line").nth(5).wait_for()
        if path := os.environ.get("SCREENSHOT"):
            page.wait_for_timeout(2000)
            page.screenshot(path=path)

        page.get_by_role("tab", name="Overview").click()
        page.get_by_text("solved at step").wait_for()
        page.wait_for_function("document.querySelector('img[src*=curve]')?.naturalWidth > 0")
        page.get_by_role("link", name="policy").first.wait_for()

        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("config.yaml").first.click()
        page.get_by_text("gae_lambda").first.wait_for()
        page.get_by_text("videos").first.click()
        page.get_by_text(re.compile(r"step_\d+\.gif")).first.click()
        page.locator("img[src^='blob:'], img[src*='.gif']").first.wait_for()

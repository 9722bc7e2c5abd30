"""Retake docs/playground.png: run the page of `specdec serve` in headless Chromium.

python -m tools.screenshot models/smollm2
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import click
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tools.live_server import PATIENCE, specdec_server

PROMPT = """Add type hints and a docstring to this function, then say in a sentence what it does.
def count_words(lines):
    counts = {}
    for line in lines:
        for word in line.lower().split():
            counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: -item[1])"""
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run", "--hide-scrollbars"),
    # The browser talks to loopback and to nothing else.
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
)


@contextlib.contextmanager
def chromium() -> Iterator[webdriver.Chrome]:
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if browser is None or driver is None:  # or Selenium would download its own
        raise click.ClickException("Put chromium and chromedriver on PATH. On Debian, run .ci/browser.sh.")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*FLAGS, *(["--no-sandbox"] if as_root else [])):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        yield page


def run_page(page: webdriver.Chrome, **fields: str) -> str:
    """Fill the fields by id, press Run, and return the status line once the page is done."""
    for name, value in fields.items():
        page.execute_script("arguments[0].value = arguments[1]", page.find_element(By.ID, name), value)
    button = page.find_element(By.ID, "run")
    button.click()
    WebDriverWait(page, PATIENCE, 0.25).until(lambda _: button.is_enabled())
    return page.find_element(By.ID, "status").text


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.option("--output", type=click.Path(path_type=Path), default="docs/playground.png", show_default=True)
@click.option("--prompt", default=PROMPT)
@click.option("--max-tokens", default=160, show_default=True)
def main(bundle: Path, output: Path, prompt: str, max_tokens: int) -> None:
    with specdec_server(bundle) as server, chromium() as page:
        page.set_window_size(1200, 800)
        page.get(server.url)
        # Another prompt first: the planner starts a fresh process with no timings.
        run_page(page, tokens="32")
        click.echo(run_page(page, prompt=prompt, tokens=str(max_tokens)))
        page.execute_script(
            "const box = document.getElementById('prompt'); box.rows = box.value.split('\\n').length"
        )
        spare = page.execute_script("return innerHeight - document.body.offsetHeight")
        page.set_window_size(1200, 800 - spare)
        output.write_bytes(page.get_screenshot_as_png())


if __name__ == "__main__":
    main()

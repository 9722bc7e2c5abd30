"""The page at /, in headless Chromium."""

import shutil

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from tools.live_server import specdec_server
from tools.screenshot import chromium, run_page

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")),
    reason="needs what .ci/browser.sh installs",
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    browser.get(server.url)
    browser.get_log("browser")  # reading empties it
    return browser


def add_options(page, **options):
    """Slip options into the page's requests, to make a random model write what a test needs.

    The request without speculation gets no `draft_tokens`, which the server would refuse.
    """
    page.execute_script(
        """const [extra, send] = [arguments[0], window.fetch];
        const extend = (body) => {
            const request = { ...JSON.parse(body), ...extra };
            if (request.speculate === "off") delete request.draft_tokens;
            return JSON.stringify(request);
        };
        window.fetch = (path, init) => send(path, { ...init, body: init.body && extend(init.body) });""",
        options,
    )


def content(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector).get_property("textContent")


def test_both_panes_show_the_models_text_and_speed(page, server, library):
    expected = library.generate([{"role": "user", "content": "Hello"}], max_tokens=24, temperature=0)
    status = run_page(page, prompt="Hello", tokens="24", speculate="draft")
    assert status.startswith("The same tokens")
    for pane in ("#speculative", "#plain"):
        assert content(page, f"{pane} .text") == expected.text
        assert float(content(page, f"{pane} .speed").removesuffix(" tokens/s")) > 0
    assert page.get_log("browser") == []
    fetched = page.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    assert {name.partition("/v1/")[0] for name in fetched} == {server.url}


def test_tokens_are_coloured_by_origin(page):
    add_options(page, draft_tokens=3, seed=1)  # left to its timings, the planner may not draft at all
    run_page(page, prompt="Hello", tokens="48", speculate="draft", temperature="1")
    script = """return [...document.querySelectorAll(arguments[0])]
        .map(span => [span.dataset.origin, getComputedStyle(span).backgroundColor])"""
    colours = dict(page.execute_script(script, "#speculative .text span"))
    assert len(set(colours.values())) == len(colours) > 1
    assert dict(page.execute_script(script, "#plain .text span")).keys() == {"target"}


def test_model_text_stays_text(page):
    markup = "<img src=x onerror=alert`1`><b>bold</b> &amp; </div>"
    add_options(page, regex=markup)
    run_page(page, prompt=markup, tokens="100")
    assert content(page, "#speculative .text") == content(page, "#plain .text") == markup
    assert page.find_elements(By.CSS_SELECTOR, "img, b") == []


def test_an_error_is_shown_as_text(page):
    add_options(page, speculate="<b>bold</b>", model="<b>bold</b>")
    assert "<b>bold</b>" in run_page(page)
    assert page.find_elements(By.CSS_SELECTOR, "b") == []


def test_stop_cancels_the_request(page, server, endless):
    add_options(page, n=64, logit_bias=endless)
    before = server.metric("specdec_sequences_finished_total", reason="cancelled")
    page.find_element(By.ID, "run").click()
    server.wait_until(lambda: server.metric("specdec_sequences_waiting") > 0, patience=60)
    page.find_element(By.ID, "stop").click()
    WebDriverWait(page, 60, 0.05).until(lambda _: content(page, "#status") == "Stopped.")
    server.wait_until(lambda: server.metric("specdec_sequences_running") == 0, patience=60)
    assert server.metric("specdec_sequences_finished_total", reason="cancelled") > before


def test_the_page_asks_for_the_key(browser, tiny_bundle):
    with specdec_server(tiny_bundle, "--api-key", "sesame", "--threads", 1) as server:
        browser.get(server.url)
        assert "API key" in run_page(browser)
        browser.find_element(By.ID, "key").send_keys("sesame")
        assert run_page(browser, tokens="4").startswith("The same tokens")

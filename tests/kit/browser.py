"""The system's Chromium, headless, through Playwright. `kit.webdrivers` adds Firefox, for static pages."""

import shutil
from contextlib import suppress

import pytest
from playwright.sync_api import TimeoutError as BrowserTimeout
from playwright.sync_api import sync_playwright

LAPTOP_VIEWPORT = {"width": 1366, "height": 650}  # a 1366 x 768 screen, minus the browser's toolbars


@pytest.fixture
def new_page():
    """A factory of pages, each in its own browser context."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-quic", "--disable-gpu"])

        def open_page(viewport=LAPTOP_VIEWPORT):
            page = browser.new_page(viewport=viewport)
            page.set_default_timeout(90_000)
            return page

        yield open_page
        browser.close()


@pytest.fixture
def page(new_page):
    return new_page({"width": 1400, "height": 1200})


def sign_up(page, url, email):
    page.goto(url)
    page.fill("#email", email)
    page.fill("#password", "a long passphrase 7")
    page.get_by_role("button", name="Create Account").click()
    page.wait_for_url(lambda url: "signup" not in url)


def sign_in_as(page, client):
    """Copy the session cookies of a client from `Studio.get_user_client`."""
    cookies = [{"name": name, "value": value, "url": str(client.base_url)} for name, value in client.cookies.items()]
    page.context.add_cookies(cookies)


def close_guide(page):
    page.get_by_text("Wear headphones").wait_for()
    page.keyboard.press("Escape")
    page.get_by_text("Wear headphones").wait_for(state="hidden")


def wait_for_clip(page):
    page.wait_for_function("[...document.querySelectorAll('audio')].filter(audio => audio.readyState >= 3).length == 2")
    page.wait_for_function("[...document.querySelectorAll('.lsf-time-box input')].some(box => /[1-9]/.test(box.value))")


def play_audio(page, key="Space"):
    """Press `key`, and return the URL of the audio that played.

    The player uses wall-clock time, so under load a short clip can end without playing. In that case, retry.
    """
    played_url_script = (
        "[...document.querySelectorAll('audio')].find(({played}) => played.length && played.end(0) > 0.3)?.src"
    )
    for _ in range(6):
        page.keyboard.press(key)
        with suppress(BrowserTimeout):
            return page.wait_for_function(played_url_script, timeout=15_000).json_value()
    pytest.fail(f"Pressing {key} played no audio.")


def submit_verdict(page, label):
    page.keyboard.press({"bonafide": "1", "spoof": "2"}[label])
    page.wait_for_selector("input[type=radio]:checked", state="attached")
    with page.expect_response(lambda response: "/annotations" in response.url and response.status == 201):
        page.keyboard.press("Control+Enter")


def label_in_browser(page, label):
    """Play the clip, wait for its heatmap, press the key of `label` and submit."""
    wait_for_clip(page)
    play_audio(page)
    page.wait_for_function("document.querySelector('.heatmap').naturalWidth > 0")
    submit_verdict(page, label)

"""The system's Chromium and Firefox, headless, through Selenium. Playwright needs its own build of Firefox."""

import base64
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

_TIMEOUT_SECONDS = 60


@dataclass
class Page:
    browser_name: str
    driver: webdriver.Remote

    def find_all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def list_visible_texts(self, selector):
        """No-break spaces become spaces."""
        script = (
            "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.innerText)"
        )
        return [" ".join(text.split()) for text in self.driver.execute_script(script, selector)]

    def get_text(self, selector):
        return " ".join(self.list_visible_texts(selector))

    def read_table(self, selector):
        """Return the cells of each row that is not a header."""
        script = """return [...document.querySelectorAll(arguments[0] + " tr:has(td)")]
            .map(row => [...row.cells].map(cell => cell.textContent))"""
        return [[" ".join(cell.split()) for cell in row] for row in self.driver.execute_script(script, selector)]

    def click(self, selector):
        self.driver.find_element(By.CSS_SELECTOR, selector).click()

    def select_option(self, selector, value):
        Select(self.driver.find_element(By.CSS_SELECTOR, selector)).select_by_value(value)

    def evaluate(self, expression):
        return self.driver.execute_script(f"return {expression}")

    def wait_until(self, expression):
        return WebDriverWait(self.driver, _TIMEOUT_SECONDS, 0.05).until(lambda _: self.evaluate(expression))

    def set_viewport_width(self, width):
        viewport = {"width": width, "height": 900}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)

    def print_to_pdf(self):
        return base64.b64decode(self.driver.print_page())


def _find_executable(*names):
    search_path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    return next(filter(None, (shutil.which(name, path=search_path) for name in names)), None) or pytest.skip(
        f"{names[0]} is not on PATH."
    )


def start_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = (
        _find_executable("chromium", "chromium-browser", "google-chrome"),
        True,
    )
    for argument in ("--headless", "--no-sandbox", "--disable-gpu", "--autoplay-policy=no-user-gesture-required"):
        options.add_argument(argument)
    return webdriver.Chrome(options, webdriver.ChromeService(_find_executable("chromedriver")))


def start_firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = _find_executable("firefox-esr", "firefox"), True
    options.add_argument("--headless")
    options.set_preference("media.autoplay.default", 0)  # allow
    return webdriver.Firefox(options, webdriver.FirefoxService(_find_executable("geckodriver")))


@contextmanager
def start_browsers():
    """Yield a `Page` in each browser."""
    with ExitStack() as stack:
        starters = {"chromium": start_chromium, "firefox": start_firefox}
        yield [Page(name, stack.enter_context(start())) for name, start in starters.items()]

"""Reports in headless Chromium."""

import shutil
from dataclasses import dataclass
from itertools import count
from typing import Any

import pytest
from playwright.sync_api import sync_playwright

from edgewise.report.page import render

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@dataclass
class Shown:
    """An open report. A figure goes by its name."""

    page: Any

    def wait(self):
        self.page.wait_for_selector("body[data-state=drawn]")

    @property
    def figures(self):
        return self.page.eval_on_selector_all("section:has(.chart svg)", "all => all.map(s => s.id)")

    def svg(self, figure):
        return self.page.inner_html(f"#{figure} .chart svg")

    def marks(self, figure, kind):
        """The row behind each drawn mark of a Vega kind: rect, symbol, line, rule or text."""
        rows = "all => all.map(mark => mark.__data__.datum)"
        return self.page.eval_on_selector_all(f"#{figure} .mark-{kind}.role-mark > *", rows)

    def texts(self, figure):
        return self.page.locator(f"#{figure} .chart text").all_text_contents()

    def choose(self, figure, control, text):
        """Moves a slider, or picks from a list, to where it shows `text`."""
        found = self.page.locator(f"#{figure} [data-control={control}]")
        if found.get_attribute("type") == "range":
            place = found.evaluate("(input, text) => JSON.parse(input.dataset.texts).indexOf(text)", text)
            assert place >= 0, f"{control} has no {text}"
            found.fill(str(place))
        else:
            found.select_option(label=text)
        self.wait()


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its event loop keeps other tests from starting theirs."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH to open reports in")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a summary's report, or an HTML file. The test fails on any console message or network request."""
    faults, context, numbers = [], browser.new_context(offline=True), count()

    def open_(source, width=800):
        if isinstance(source, dict):
            html, source = render(source), tmp_path / f"report-{next(numbers)}.html"
            source.write_text(html, encoding="utf-8")
        page, address = context.new_page(), source.resolve().as_uri()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("console", lambda message: faults.append(f"{message.type}: {message.text}"))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url == address or faults.append(f"request: {request.url}"))
        page.goto(address)
        assert not faults
        shown = Shown(page)
        shown.wait()
        return shown

    yield open_
    context.close()
    assert not faults

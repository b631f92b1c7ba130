"""Reports in headless Chromium."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from benchmarks.report import chromium, launch
from edgewise.report.page import render
from edgewise.studies.results import summary_from_json

LAYOUT = """() => {
  const faults = [];
  for (const each of [document.documentElement, ...document.querySelectorAll(".wide")])
    if (each.scrollWidth > each.clientWidth) faults.push(`too wide: ${each.textContent.trim().slice(0, 30)}`);
  for (const svg of document.querySelectorAll(".chart svg")) {
    const frame = svg.getBoundingClientRect(), figure = svg.closest("section").id;
    const seen = [...svg.querySelectorAll("text")].filter((t) => t.textContent && t.getAttribute("opacity") != "0");
    const boxes = seen.map((text) => [text, text.getBoundingClientRect()]);
    for (const [text, a] of boxes)
      if (a.left < frame.left - 1 || a.right > frame.right + 1 || a.top < frame.top - 1 || a.bottom > frame.bottom + 1)
        faults.push(`${figure}: ${text.textContent} is cut off`);
    const upright = boxes.filter(([text]) => Math.abs(text.getCTM().a * text.getCTM().b) < 0.001);
    upright.forEach(([text, a], i) => upright.slice(0, i).forEach(([other, b]) => {
      const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
      const up = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
      // A line's box is a little taller than its letters.
      if (Math.min(across, up) > 2) faults.push(`${figure}: ${text.textContent} covers ${other.textContent}`);
    }));
  }
  return faults;
}"""

# Scrolls to the first mark whose row has these values, and gives a point on it: `along` a line, or in another's box.
POINT = """(shapes, [where, along]) => {
  const matches = (shape) => Object.entries(where).every(([field, value]) => shape.__data__.datum[field] === value);
  const shape = shapes.find(matches);
  if (!shape) throw new Error(`no mark has ${JSON.stringify(where)}`);
  shape.scrollIntoView({ block: "center" });
  if (["line", "rule"].includes(shape.__data__.mark.marktype)) {
    const { x, y } = shape.getPointAtLength(along * shape.getTotalLength()).matrixTransform(shape.getScreenCTM());
    return [x, y];
  }
  const { left, top, width, height } = shape.getBoundingClientRect();
  return [left + along * width, top + along * height];
}"""
CELLS = "rows => rows.map(row => [...row.children].map(cell => cell.textContent))"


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

    def point(self, figure, kind, where, along=0.5):
        point = self.page.eval_on_selector_all(f"#{figure} .mark-{kind}.role-mark > *", POINT, [where, along])
        self.page.evaluate("() => new Promise(requestAnimationFrame)")  # the scroll's event would hide a tooltip
        return point

    def hover(self, figure, kind, where, along=0.5):
        """Moves the pointer to the mark whose row has the values `where`, and gives the tooltip as a dict."""
        self.page.mouse.move(*self.point(figure, kind, where, along))
        return self.tooltip()

    def tooltip(self):
        return dict(self.page.eval_on_selector_all("#tooltip:not([hidden]) tr", CELLS))

    def click(self, figure, kind, where, along=0.5):
        self.page.mouse.click(*self.point(figure, kind, where, along))
        self.wait()

    def saved(self, figure, button):
        """Presses a button such as SVG or "nodes CSV", and gives Playwright's download."""
        self.page.wait_for_timeout(110)  # Chromium drops downloads beyond ten a second
        with self.page.expect_download() as download:
            self.page.click(f"#{figure} .save button:text-is('{button}')")
        return download.value

    def download(self, figure, button, **reading):
        """The file's bytes, or a CSV as a pandas table."""
        path = self.saved(figure, button).path()
        return pd.read_csv(path, **reading) if button.endswith("CSV") else path.read_bytes()

    def csv_buttons(self, figure):
        return self.page.locator(f"#{figure} .save button:has-text('CSV')").all_text_contents()

    def rows(self, selector):
        return self.page.eval_on_selector_all(f"{selector} tr", CELLS)

    def table(self, title):
        return self.rows(f"section:has(> h2:text-is('{title}')) tbody")

    def chosen(self, figure, control):
        found = self.page.locator(f"#{figure} [data-control={control}]")
        return found.evaluate("({ dataset: { texts }, value }) => texts ? JSON.parse(texts)[value] : value")

    def texts(self, figure):
        return self.page.locator(f"#{figure} .chart text").all_text_contents()

    def faults_of_layout(self):
        """Text that is cut off or covers other text, and anything wider than the window."""
        return self.page.evaluate(LAYOUT)

    def choose(self, figure, control, text):
        """Moves a slider, or picks from a list, to where it shows `text`, or types that in a search box."""
        found = self.page.locator(f"#{figure} [data-control={control}]")
        if found.get_attribute("type") == "range":
            place = found.evaluate("(input, text) => JSON.parse(input.dataset.texts).indexOf(text)", text)
            assert place >= 0, f"{control} has no {text}"
            found.fill(str(place))
        elif found.get_attribute("type") == "search":
            found.fill(text)
        else:
            found.select_option(label=text)
        self.wait()


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, its event loop keeps other tests from starting theirs."""
    if not chromium():
        pytest.skip("there is no chromium on PATH to open reports in")
    with sync_playwright() as playwright:
        # No page is open for long enough to repay the optimising of its scripts.
        launched = launch(playwright, "--js-flags=--no-maglev --no-turbofan")
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a summary's report, or an HTML file. The test fails on any console message or network request.

    Drawing takes most of a test's time, so a test of a few figures says that `only` those are to be drawn.
    """
    faults, context, numbers = [], browser.new_context(offline=True), count()

    def open_(source, width=800, fragment="", only=None):
        if isinstance(source, dict):
            source = summary_from_json(source)
        if only or not isinstance(source, Path):
            html = source.read_text(encoding="utf-8") if isinstance(source, Path) else render(source)
            if only:
                before, _, figures = html.rpartition("\ndraw(")
                html = f"{before}\n((all) => draw(all.filter(({{ name }}) => {only.split()}.includes(name))))({figures}"
            source = tmp_path / f"report-{next(numbers)}.html"
            source.write_text(html, encoding="utf-8")
        page, address = context.new_page(), source.resolve().as_uri()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("console", lambda message: faults.append(f"{message.type}: {message.text}"))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on(
            "request",
            lambda request: request.url.partition("#")[0] == address or faults.append(f"request: {request.url}"),
        )
        page.goto(address + fragment)
        assert not faults
        shown = Shown(page.frames[1] if len(page.frames) > 1 else page)  # a notebook's output is a frame
        shown.wait()
        return shown

    yield open_
    context.close()
    assert not faults

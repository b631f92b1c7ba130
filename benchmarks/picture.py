"""The README's picture: the top of a stability run's report.

python -m benchmarks.picture RUN docs/demo.png
"""

import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.report import launch

if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1280, "height": 800})
        page.goto((run / "report.html").resolve().as_uri())
        page.wait_for_selector("body[data-state=drawn]")
        top = page.locator("section").first.bounding_box()
        assert top
        page.screenshot(path=picture, clip={"x": 0, "y": 0, "width": 1280, "height": top["y"] + top["height"] + 16})

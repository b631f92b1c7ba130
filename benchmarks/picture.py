"""The README's picture: the top of a stability run's report, in two columns.

python -m benchmarks.picture RUN docs/demo.png
"""

import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.report import launch

TWO_COLUMNS = """
body { columns: 2; column-gap: 3rem; max-width: none; margin: 0; padding: 1.5rem; }
section, section.explorer, footer, button { display: none; }
header > :not(h1, .lead), .terms, #own-edges .controls, .caption { display: none; }
#dissociation, #own-edges { display: block; margin-top: 1rem; padding-top: 1rem; }
#own-edges { break-before: column; margin: 0; padding: 0.3rem 0 0; border: 0; }
"""

if __name__ == "__main__":
    run, picture = map(Path, sys.argv[1:])
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": 1640, "height": 900}, device_scale_factor=0.66)
        page.goto((run / "report.html").resolve().as_uri())
        page.wait_for_selector("body[data-state=drawn]")
        page.add_style_tag(content=TWO_COLUMNS)
        page.screenshot(path=picture, full_page=True)

"""Sphinx's settings for `make docs`, which fails on a link to a missing page, heading or file."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("reference")))

project = "edgewise"
extensions = ["myst_nb", "sphinx.ext.autodoc", "generated"]
html_theme = "furo"
myst_heading_anchors = 4
nb_execution_mode = "off"  # the tests run the tutorial
default_role = "code"
autodoc_typehints = "none"
autodoc_member_order = "bysource"

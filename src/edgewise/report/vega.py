"""The script of Vega and Vega-Lite that a page carries. vl-convert bundles it, and also draws the files for paper.

Bundling takes over a second, which is most of `edgewise report`. So the result is kept in the user's cache folder.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import vl_convert

from edgewise.errors import EdgewiseError
from edgewise.store.folder import write_file


@cache
def vega_script() -> str:
    """A kept file starts with its own checksum, so one that is damaged is made again."""
    with suppress(OSError, RuntimeError):
        checksum, _, script = _kept_file().read_bytes().partition(b"\n")
        if checksum == _checksum(script):
            return script.decode()
    script = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").encode()
    with suppress(EdgewiseError, RuntimeError):  # there may be no home, or one that is read-only
        write_file(_kept_file(), _checksum(script) + b"\n" + script)
    return script.decode()


def _kept_file() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return folder / "edgewise" / f"vega-{version('vl-convert-python')}"


def _checksum(script: bytes) -> bytes:
    return hashlib.sha256(script).hexdigest().encode()

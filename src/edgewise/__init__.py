"""edgewise: does a transformer solve every version of a task with the same circuit?

`__init__.pyi` lists the public API. Each name is imported on first use, so that `edgewise --help` needs no PyTorch.
"""

from typing import Any

import lazy_loader

from edgewise.circuits import Drawable, Drawing

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _draw(circuit: Any) -> Drawing:
    from edgewise.report.page import circuit_chart  # scoring must work without the plotting libraries

    return circuit_chart(circuit)


Drawable._drawn_by = _draw

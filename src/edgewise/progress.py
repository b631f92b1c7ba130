"""How work reports its progress, without knowing who watches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

ProgressCallback = Callable[[float], None]
"""Is called with the fraction of the work that has just been done. The fractions add up to 1."""


def ignore_progress(fraction: float) -> None:
    """The callback for work that nobody watches."""


def progress_share(on_progress: ProgressCallback, share: float) -> ProgressCallback:
    """The callback for a step that is `share` of the whole work."""
    return lambda fraction: on_progress(fraction * share)


@dataclass
class ProgressTally:
    """A progress callback that remembers how much it has passed on."""

    on_progress: ProgressCallback
    done: float = 0.0

    def __call__(self, fraction: float) -> None:
        self.done += fraction
        self.on_progress(fraction)


@contextmanager
def without_library_bars() -> Iterator[None]:
    """Hides the bars of transformers and of the hub. Their own switches would forget what the user had set."""
    from huggingface_hub.utils.tqdm import progress_bar_states
    from transformers.utils.logging import set_tqdm_hook

    states, hook = dict(progress_bar_states), set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    progress_bar_states.update(dict.fromkeys([*states, "_global"], False))
    try:
        yield
    finally:
        set_tqdm_hook(hook)
        progress_bar_states.clear()
        progress_bar_states.update(states)

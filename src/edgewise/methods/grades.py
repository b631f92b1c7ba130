"""Whether a patched run answers rightly, by its logits at the scored tokens."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.engine.pairs import UNKNOWN_CLASS, Pair
from edgewise.models.tensors import Logits
from edgewise.models.tokenizer import Tokens

Contest = tuple[int, Tokens, Tokens]
"""A place among the scored tokens, the tokens that are right there, and those that one of them must beat."""


def are_right(
    pairs: Sequence[Pair], logits: Logits, forced: bool, choices: Sequence[Tokens] = ()
) -> Float[Tensor, "run pair"]:
    """Each token of the answer must be the likeliest, given those before it. A `forced` one need only beat its rivals.

    Those are the wrong answer, or the other choices. `choices` has their tokens in each way that they can be spaced.
    """
    grades, lengths = [], [len(pair.answer) for pair in pairs]
    for pair, own, likeliest in zip(pairs, logits.split(lengths, 1), logits.argmax(-1).split(lengths, 1), strict=True):
        if forced and (contest := _against_choices(pair, choices) or against_wrong(pair)):
            place, right, wrong = contest
            grades.append(own[:, place, list(right)].amax(1) > own[:, place, list(wrong)].amax(1))
        elif pair.right:
            grades.append(torch.isin(likeliest[:, 0], likeliest.new_tensor(pair.right)))
        else:
            grades.append((likeliest == likeliest.new_tensor(pair.answer)).all(1))
    return torch.stack(grades, 1).to(logits.dtype)


def against_wrong(pair: Pair) -> Contest | None:
    """Where the answer and the wrong answer first differ, if they do."""
    if UNKNOWN_CLASS in pair.answer + pair.wrong:
        return None
    if pair.right:
        return (0, pair.right, pair.wrong) if pair.wrong else None
    both = enumerate(zip(pair.answer, pair.wrong, strict=False))
    return next(((place, (right,), (wrong,)) for place, (right, wrong) in both if right != wrong), None)


def _against_choices(pair: Pair, choices: Sequence[Tokens]) -> Contest | None:
    for place, token in enumerate(pair.answer):
        for tokens in choices:
            if token in tokens and (others := tuple(other for other in tokens if other != token)):
                return place, (token,), others
    return None

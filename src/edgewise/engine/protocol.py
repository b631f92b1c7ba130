"""The one protocol behind which the kinds of model differ, so that the stages of a study never ask which they have.

An `Engine` takes examples to a loaded model: it makes their pairs, gets their responses, makes the floor's pairs, and
describes the model and a pair. language.py has that of a language model, and labelled.py that of a classifier. The
pairs are then run by batches.py, whose `Batch` has the same calls for every network.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from edgewise.engine.pairs import Dropped, Pair
from edgewise.models.classifiers.classifier import Classifier
from edgewise.models.loading.language_model import LanguageModel
from edgewise.models.tokenizer import Tokens
from edgewise.options.groups import ModelSpec, ScoringOptions
from edgewise.progress import ProgressCallback
from edgewise.tasks.examples import Example
from edgewise.tasks.prompting import Grade, Prompting

T = TypeVar("T")

FLOOR_PAIRS = 20

FLOOR_BLOCKS = 10


@dataclass(frozen=True)
class Response:
    prompt: Tokens
    tokens: Tokens
    """Including the token that ended it."""
    text: str
    """Up to the stop string."""
    grade: Grade
    prefers_answer: bool | None = None
    """Whether the answer is likelier than the wrong answer, if the two were compared."""
    cut_short: bool = False
    """Whether it was left unfinished once its grade was settled. Its text then ends with an ellipsis."""


class PairTexts(NamedTuple):
    """A pair as a reader should see it. An image or a tensor is given by its name."""

    prompt: str
    corrupted: str
    answer: str
    """Empty if the label is none of a classifier's classes."""
    label: str
    """The answer as a table of examples gives it, where a class is its number."""


class Description(NamedTuple):
    layers: list[str]
    """For each layer, its nodes and how they are run."""
    kept_whole: dict[str, str]
    """For each attention sublayer that is not split into heads, why."""
    checks: list[tuple[str, float, float]]
    """What each check showed when the model was loaded, its error, and its tolerance."""
    work: int
    """About the multiplications that one token or one image takes."""
    notices: list[str]
    """What a study with these options should say of the model, beside the model's own notices."""
    chat_date: str | None = None
    is_classifier: bool = False


@dataclass(frozen=True, eq=False)
class Engine(ABC):
    model: LanguageModel | Classifier
    options: ScoringOptions

    @staticmethod
    @abstractmethod
    def load(spec: ModelSpec, device: str | None) -> LanguageModel | Classifier:
        """Refuses the options that do not apply to this kind of model."""

    @abstractmethod
    def pair(self, index: int, candidates: Iterable[Example]) -> tuple[Example, Pair | Dropped]:
        """Of an example with each corrupted prompt that it may take, the one that lines up best, and its pair."""

    def choose(self, candidates: Iterable[Example]) -> Example:
        """The candidate that `pair` takes."""
        return self.pair(0, candidates)[0]

    def reading_ahead(self, items: Iterable[T], example_of: Callable[[T], Example]) -> Iterator[T]:
        """Yield `items`, once whatever makes their pairs faster has been done for many at a time."""
        return iter(items)

    @abstractmethod
    def reading_digest(self, prompt: str) -> str:
        """It changes with the tokenizer, or with the way that images are prepared."""

    def check_token_ids(self, examples: Sequence[Example], judge: bool) -> list[str]:
        """Refuses answers that are ids of no tokens, or with `judge`, of unlikely ones. Gives notices of the others."""
        return []

    @abstractmethod
    def respond(
        self,
        examples: Sequence[Example],
        prompting: Prompting,
        limit: int | None,
        batch_tokens: int,
        on_progress: ProgressCallback,
        may_cut: Sequence[bool] = (),
    ) -> list[Response]:
        """The graded answer to each clean prompt, of at most `limit` tokens. Of those that `may_cut` marks, only the
        grade is wanted."""

    @abstractmethod
    def prefers_answers(self, examples: Sequence[Example], batch_tokens: int) -> list[bool | None]:
        """Whether each answer is likelier than its wrong answer. None where no token tells the two apart."""

    def completes_prompt(self, example: Example, prompting: Prompting) -> bool:
        """Whether the answers merge with the prompt's last tokens, so that the response has to write those again."""
        return False

    def choice_tokens(self, choices: Sequence[str]) -> list[Tokens]:
        """The first tokens of a forced reply's choices, in each way of spacing them that tells them all apart."""
        return []

    @abstractmethod
    def floor_pairs(self, lines: Sequence[str], blanked: Pair | None) -> tuple[str, list[Pair]]:
        """What the floor is made of, and its pairs. `lines` are ordinary text, or the names of images.

        Some edges respond to padding whatever it replaces, so beside pairs such as `blanked` the floor is blanked too.
        """

    @abstractmethod
    def describe(self, precise: bool = False) -> Description:
        """`precise` says whether single edges or activations will be patched."""

    @abstractmethod
    def differences_from_mib(self) -> Iterator[str]:
        """Why MIB would give another CPR and CMD for the same model and pairs. docs/methods.md lists each."""

    @abstractmethod
    def texts_of(self, pair: Pair) -> PairTexts: ...

    @abstractmethod
    def spelling(self, output: int) -> str:
        """The token or the class that one of the logits stands for."""

    def tokens_of(self, pair: Pair) -> list[str]:
        """The text of each clean token. There are none if the input is shown whole."""
        return []

    def start_of_answer(self, pair: Pair, written: str) -> str:
        """The first thing that the model must predict of an answer that was `written` so. A class is one thing."""
        return written

    def head_names(self) -> list[str]:
        """The heads whose `attention` can be read."""
        return []

    def attention(self, pairs: Sequence[Pair], pooled: int) -> list[Tensor]:
        """For each pair, as [head, position]. The `pooled` positions after the first count as one."""
        return [torch.zeros(0, 0) for _ in pairs]

    def attention_from(
        self, pairs: Sequence[Pair], queries: Sequence[tuple[int, int]], heads: Sequence[str]
    ) -> dict[str, Tensor]:
        """For each of some `head_names`, [query, position]. A query is a pair's number and a position in it."""
        return {}

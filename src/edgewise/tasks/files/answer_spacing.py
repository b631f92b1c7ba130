"""The space between a prompt and its answer, which spreadsheets trim and people leave out.

It is decided once for a table. If any answer is clearly a new word and has no space, the answers were trimmed, and each
gets its space back, except where its own text shows that none was there. Otherwise all are read as written.
"""

import re
import unicodedata
from collections.abc import Sequence

from edgewise.tasks.examples import Example, TokenId, with_answers

_PUNCTUATION = ",;:.!?"
_CLOSERS = "\"')]\N{RIGHT DOUBLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}»"
_ENDS_A_WORD = _PUNCTUATION + _CLOSERS + "%…"


def with_leading_spaces(examples: Sequence[Example]) -> list[Example]:
    answers = ((e.clean, text) for e in examples for text in (e.answer, e.wrong_answer, *e.accepted, *e.rejected))
    if not any(starts_a_word(prompt, text) for prompt, text in answers if text and not isinstance(text, TokenId)):
        return list(examples)
    return list(map(_spaced, examples))


def _spaced(example: Example) -> Example:
    return with_answers(example, lambda answer: answer if _is_attached(example.clean, answer) else " " + answer)


def _is_attached(prompt: str, answer: str) -> bool:
    """Whether no space can have been trimmed from between the two."""
    if starts_a_word(prompt, answer):
        return False
    last, first = prompt[-1], answer[0]
    if last.isspace() or first.isspace() or _is_unspaced_script(last) or _is_unspaced_script(first):
        return True
    if first in _ENDS_A_WORD and not (first in "\"'" and len(answer) > 2 and answer[-1] == first):
        return True
    if first.isdecimal() and re.search(r"\d[.,:]?$", prompt):  # the number goes on, as in "17" and "32"
        return True
    if unicodedata.category(last) in ("Ps", "Pi") or re.search(r"""(^|\s)["'$£€#@]$""", prompt):
        return True
    if unicodedata.category(last)[0] in "LMN" or re.search(r"\*\*[^*]+\*\*$", prompt):  # a word, perhaps in bold
        return False
    if last in ",;:":  # the prompt's own use of the mark decides, as in "a,b,"
        return re.search(rf"{last}[^\s\d]*{last}$", prompt) is not None
    return last not in _ENDS_A_WORD and re.search(r"\s\W+$", prompt) is None  # as in "1+1=", but not "1 + 1 ="


def _is_unspaced_script(char: str) -> bool:
    script = unicodedata.name(char, "").partition(" ")[0]
    is_wide = unicodedata.east_asian_width(char) in "WF" and unicodedata.category(char)[0] != "S"
    return script in ("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN") or (is_wide and script != "HANGUL")


def starts_a_word(prompt: str, answer: str) -> bool:
    """Whether `answer` is clearly a new word after `prompt`, although no space parts them."""
    first = answer[0]
    if not (_is_cased(first) or _is_latin(first) or first in "0123456789"):
        return False
    prompt = unicodedata.normalize("NFC", prompt)
    if _is_latin(prompt[-1]) and _is_latin(first):
        return True
    if prompt[-1].isspace():
        return False
    *earlier, word = prompt.rsplit(maxsplit=1)
    if len(word) > 1 and all(map(_is_cased, word)):
        # "is" and "42" are two words, as are two in Cyrillic or Greek. "CO" and "2" are not.
        return bool(earlier) and (word.islower() or not first.isdecimal())
    # In prose, a whole word after a number, a bracket or an abbreviation is a new one, unlike the "th" of "4th".
    if earlier and re.match(r"[^\W\d_]{3}", answer) and re.search(r"(\w[)%\"”]|^\d+|^([A-Z]\.){2,})$", word):
        return True
    return _ends_a_clause(prompt.rstrip(_CLOSERS), first)


def _ends_a_clause(prompt: str, first: str) -> bool:
    """Whether the prompt ends in the punctuation of prose, unlike that of "a,b,", "12:" or "os."."""
    text = prompt.rstrip(_PUNCTUATION)
    before, mark = text.rstrip(_CLOSERS)[-1:], prompt[-1:]
    if text == prompt or not before.isalnum() or prompt.endswith("::") or (mark == "." and not first.isupper()):
        return False
    # An earlier use of this mark shows whether a space follows it. Between digits, it must be a list such as "1, 2,".
    escaped = re.escape(mark)
    if before.isdecimal() and first.isdecimal():
        return re.search(rf"\d{escaped} \d+$", text) is not None
    if following := re.findall(rf"{escaped}(?=( |[^\W\d]|(?<!\d.)\d))", text):
        return following[-1] == " "
    return len(text.split(maxsplit=1)) > 1 or (len(text) > 1 and text.isalpha() and text.istitle())


def _is_cased(char: str) -> bool:
    """The scripts that have capitals all put spaces between their words."""
    return char.lower() != char.upper() and char.isalpha()


def _is_latin(char: str) -> bool:
    return unicodedata.name(char, "").startswith("LATIN")

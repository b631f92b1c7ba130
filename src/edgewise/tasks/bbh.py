"""The files of BIG-Bench Hard (Suzgun et al. 2023), as they are published."""

import json
import re
from pathlib import Path

from edgewise.errors import EdgewiseError
from edgewise.tasks.examples import Problem
from edgewise.tasks.files import read_text
from edgewise.tasks.prompting import CONCLUDE, QA_SEPARATOR, QA_TEMPLATE, THINK, Prompting
from edgewise.tasks.task import Subtask, Task

_WORKED = re.compile(
    rf"\s*(?P<question>\S.*?)\s*\nA: *{re.escape(THINK)} *(?P<reasoning>\s*\S.*?) *"
    rf"{CONCLUDE} +(?P<answer>[^\n]+?)\.?\s*",
    re.DOTALL,
)


def read_bbh(path: str | Path) -> Task:
    """A file of `{"examples": [{"input", "target"}]}` as a few-shot task with one subtask."""
    path = Path(path)
    try:
        # Numbers stay text, so that a target of 1.50 is not turned into 1.5.
        data = json.loads(read_text(path), parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise EdgewiseError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    examples = data.get("examples") if isinstance(data, dict) else None
    if not isinstance(examples, list) or not examples:
        layout = '{"examples": [{"input": "...", "target": "..."}]}'
        raise EdgewiseError(f"{path} has no examples in BIG-Bench Hard's layout, which is {layout}.")
    problems = []
    for number, example in enumerate(examples, 1):
        for key in ("input", "target"):
            value = example.get(key) if isinstance(example, dict) else None
            if not isinstance(value, str) or not value.strip():
                raise EdgewiseError(f'{path}, example {number} needs "{key}", as text in double quotes.')
        problems.append(Problem(example["input"], example["target"].strip()))
    answers = sorted({problem.answer for problem in problems})
    binary = len(answers) == 2 and all(answer.isalpha() for answer in answers)
    prompting = Prompting(
        template=QA_TEMPLATE, separator=QA_SEPARATOR, style="few-shot", choices=tuple(answers) if binary else ()
    )
    return Task(path.stem, [Subtask("all", problems)], prompting=prompting)


def read_worked(path: str | Path) -> Prompting:
    """A chain-of-thought prompt file: its instruction and its worked examples, without its canary."""
    path = Path(path)
    lines = [line.rstrip() for line in read_text(path).split("\n") if "canary guid" not in line.lower()]
    text = "\n".join(lines).replace(THINK.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}"), THINK)
    head, *blocks = re.split(r"^Q:", text, flags=re.MULTILINE)
    layout = f'"Q: <question>", then on a new line "A: {THINK} <reasoning> {CONCLUDE} <answer>."'
    if not blocks:
        raise EdgewiseError(f"{path} has no worked examples. Write each as {layout}")
    worked = []
    for number, block in enumerate(blocks, 1):
        match = _WORKED.fullmatch(block)
        if not match or block.count(THINK) > 1:
            raise EdgewiseError(f"{path}, worked example {number} must have the form {layout}")
        worked.append(Problem(match["question"], match["answer"], reasoning=match["reasoning"]))
    return Prompting(
        instruction=re.split(r"^-{3,}$", head, flags=re.MULTILINE)[-1].strip(),
        template=QA_TEMPLATE,
        separator=QA_SEPARATOR,
        style="chain-of-thought",
        worked=worked,
    )

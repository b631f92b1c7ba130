import re
from html import unescape

import edgewise
from edgewise.report.page import render
from edgewise.studies.results import summary_from_json
from tests.runs.release_0_2 import FOLDER


def test_only_the_words_that_differ_are_marked_and_each_is_marked_whole():
    prompts = {"prompt": "Anna and Tom were exciting.\n1 + 2", "corrupted": "Anne and Tom were boring.\n1 + 2"}
    summary = edgewise.load(FOLDER / "stability").summary
    page = render(summary_from_json(summary | {"examples": [each | prompts for each in summary["examples"]]}))
    assert {unescape(cell) for cell in re.findall(r"<td[^>]*>(<mark>.*?)</td>", page, re.DOTALL)} == {
        "<mark>Anna</mark> and Tom were <mark>exciting</mark>.\n1 + 2",
        "<mark>Anne</mark> and Tom were <mark>boring</mark>.\n1 + 2",
    }

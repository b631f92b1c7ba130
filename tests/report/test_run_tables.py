from edgewise.report.circuit import _marked
from edgewise.store.summaries import ExamplePair


def test_only_the_words_that_differ_are_marked_and_each_is_marked_whole():
    prompts = {"prompt": "Anna and Tom were exciting.\n1 + 2", "corrupted": "Anne and Tom were boring.\n1 + 2"}
    clean, corrupted = _marked(ExamplePair.model_construct(**prompts))
    assert [text for text, differs in clean.parts if differs] == ["Anna", "exciting"]
    assert [text for text, differs in corrupted.parts if differs] == ["Anne", "boring"]
    assert ["".join(text for text, _ in cell.parts) for cell in (clean, corrupted)] == list(prompts.values())

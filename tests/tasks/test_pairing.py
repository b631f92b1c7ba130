"""Properties of the pairing, on generated tasks. The examples are the same on every run."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from edgewise import EdgewiseError, Example, Prompting, Subtask, Task
from edgewise.engine.pairs import nearest_in_length, noisy_to_clean
from edgewise.options.groups import TaskOptions
from edgewise.tasks.registry import resolve_task
from tests import tiny

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=HealthCheck)


@seeded
@given(
    rows=st.lists(st.tuples(st.sampled_from("pq"), st.sampled_from("123")), min_size=2, max_size=40),
    blocks=st.integers(1, 10),
    seed=st.integers(0, 9),
)
def test_a_partner_is_of_the_same_subtask_and_block_with_another_answer(rows, blocks, seed):
    table = [{"clean": f"{i}=", "answer": answer, "subtask": name} for i, (name, answer) in enumerate(rows)]
    task = resolve_task(table, TaskOptions())
    for subtask in task.subtasks:
        own = subtask.source
        if len({example.answer for example in own}) == 1:
            with pytest.raises(EdgewiseError, match="nothing to corrupt a prompt with"):
                task.blocks_for(subtask, blocks)
            continue
        count = task.blocks_for(subtask, blocks)
        for i, example in enumerate(own):
            found = list(task.candidates(subtask, i, seed=seed, blocks=count))
            allowed = [(e.clean, e.answer) for e in own[i % count :: count] if e.answer != example.answer]
            assert sorted((e.corrupted, e.wrong_answer) for e in found) == sorted(allowed) != []
            assert {(e.clean, e.answer) for e in found} == {(example.clean, example.answer)}
            assert found == list(task.candidates(subtask, i, seed=seed, blocks=count))


@seeded
@given(size=st.integers(6, 30), shots=st.integers(1, 4), seed=st.integers(0, 9))
def test_shots_are_shared_by_both_prompts_and_give_neither_away(size, shots, seed):
    subtask = Subtask("all", [Example(f"q{i}=", str(i)) for i in range(size)])
    task = Task("sums", [subtask], prompting=Prompting(style="few-shot", shots=shots))
    for example in task.candidates(subtask, seed % size, seed=seed, blocks=task.blocks_for(subtask, 10)):
        (*before, question), (*same, partner) = example.clean.split("\n"), example.corrupted.split("\n")
        assert before == same and len(set(before)) == shots and question != partner
        assert not any(shot.startswith((question, partner)) for shot in before)


texts = st.lists(st.sampled_from(["a", "b", " ", "1", "2", "17", "50", "=", "é"]), max_size=5).map("".join)
words = st.tuples(texts, st.sampled_from(["a", "17", "50", "="])).map("".join)


@settings(seeded, max_examples=300)
@given(clean=words, corrupted=words, answer=words, wrong=words, metric=st.sampled_from(["kl", "logit-diff"]))
def test_a_pair_leaves_both_texts_alone(clean, corrupted, answer, wrong, metric):
    tokenizer = tiny.model("gpt2").tokenizer
    example = Example(clean, answer, corrupted=corrupted, wrong_answer=wrong)
    pair, skipped = (noisy_to_clean(0, example, tokenizer, metric, unequal) for unequal in ("align", "skip"))
    whole, other = tokenizer.encode(clean + answer), tokenizer.encode(clean + wrong)
    if isinstance(pair, str):
        is_prefix = whole[: len(other)] == other[: len(whole)]
        assert pair == ("undecided" if metric == "logit-diff" and is_prefix else "identical")
        return
    assert pair.resized == (len(pair.clean) != len(pair.corrupted)) and pair.clean != pair.corrupted
    assert pair.merged or tokenizer.decode(pair.corrupted).startswith(corrupted)
    assert pair.clean[0] == pair.corrupted[0] == tokenizer.bos
    assert skipped == ("unequal" if pair.resized else pair)
    if metric == "kl":
        assert pair.clean[: pair.prompt_length] + pair.answer == whole
    else:
        end = len(pair.clean) + 1
        assert (pair.clean + pair.answer, pair.clean + pair.wrong) == (whole[:end], other[:end])
        assert pair.answer != pair.wrong


@seeded
@given(lengths=st.lists(st.integers(1, 7), min_size=1, max_size=6))
def test_a_partner_is_as_long_as_the_prompt_or_else_shorter(lengths):
    candidates = [Example("aaaa", "x", corrupted="b" * n, wrong_answer="y") for n in lengths]
    chosen = nearest_in_length(candidates, tiny.model("gpt2").tokenizer, "kl")
    assert len(chosen.corrupted) == max((n for n in lengths if n <= 4), default=min(lengths))

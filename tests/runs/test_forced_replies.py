"""Version 0.1.0 compared a forced reply's choices without the space before them. Its replies are not kept."""

import pytest

from edgewise.engine import language as responses
from edgewise.store import resume
from tests.runs.rig import assert_same, study


@pytest.mark.usefixtures("no_attention_patterns")
@pytest.mark.parametrize("examples", ["all", "correct"])
def test_a_grown_run_has_no_reply_that_was_forced_among_unspaced_choices(tmp_path, scored, examples):
    def unspaced(example, choices, tokenizer, chat):
        return tokenizer.prompt(example.clean), list(map(tokenizer.bare, choices))

    options = {"task": "sports", "forced": True, "shots": 1, "examples": examples}
    with pytest.MonkeyPatch.context() as released:
        released.setattr(responses, "_choices_after", unspaced)
        released.setattr(resume.ResumableSubtask, "_forces_choices", lambda _: False)
        old = study(tmp_path, n=3, **options)
    assert not old.responses.equals(study(n=3, **options).responses)
    scored.clear()
    grown = study(tmp_path, n=4, **options)
    assert {index for _, index in scored} == ({3} if examples == "all" else {0, 1, 2, 3})
    assert_same(grown, study(n=4, **options))
    scored.clear()
    study(tmp_path, n=4, **options)
    assert scored == scored.asked == []

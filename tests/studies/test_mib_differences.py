import pytest

import edgewise
from tests import seams, tiny


def run_on(family, tokenizer, **options):
    settings = {"n": 1, "accuracy_n": 0, "digits": 1, "shots": 0, "method": "eap", "metric": "logit-diff"} | options
    return edgewise.circuit("addition", tiny.model(family).source, tokenizer=tokenizer, progress=False, **settings)


@pytest.mark.parametrize(
    ("family", "special", "options", "named"),
    [
        ("llama", {}, {}, []),
        ("llama", {}, {"ablation": "zero"}, []),
        ("gemma2", {}, {}, ["norm after attention"]),
        ("qwen2", {"bos_token": None}, {}, ["no BOS"]),
        ("gpt2", {}, {"ablation": "zero"}, ["position embeddings"]),
        ("gpt2", {}, {"ablation": "mean"}, ["position embeddings", "The mean is over all"]),
        ("llama", {}, {"method": "eap-ig", "metric": "kl"}, ["The metric is kl"]),
    ],
)
def test_cpr_and_cmd_come_with_each_way_in_which_mib_differs(family, special, options, named):
    run = run_on(family, tiny.tokenizer(**special), **options)
    said = edgewise.evaluate(run, random=0, progress=False)["differs_from_mib"]
    assert len(said) == len(named) and all(words in sentence for words, sentence in zip(named, said, strict=True))


def test_eos_can_be_made_the_bos_as_in_mib():
    tokenizer = tiny.tokenizer(bos_token=None)
    tokenizer.bos_token = tokenizer.eos_token
    run = run_on("qwen2", tokenizer)
    assert seams.stored(run)[0].pairs[0].clean[0] == tokenizer.eos_token_id
    assert edgewise.evaluate(run, random=0, progress=False)["differs_from_mib"] == []

"""The command that `discover` suggests."""

import json
import shlex
from pathlib import Path


def test_the_next_command_is_the_same_experiment(edgewise, saved, few_figures):
    lines = [f"{i}{kind}=,{i}{kind}+,{i % 3},x" for i in range(10, 22) for kind in "ab"]
    Path("prompts.csv").write_text("\n".join(["one,corrupted,answer,wrong_answer", *lines]))
    flags = "--random-weights --no-bos --seed 3 --forced --method eap-ig --steps 2 --unequal skip --dtype float64"
    given = ["--model", saved("gpt2", layers=1), "--column", "clean=one", "--groups", 2, *flags.split()]
    said = edgewise("discover", "prompts.csv", *given, "--out", "groups")
    edgewise(*shlex.split((said.out + said.err).partition("Next: edgewise")[2].splitlines()[0]), "--out", "next")
    first, second = (json.loads(Path(folder, "summary.json").read_text()) for folder in ("groups", "next"))
    assert first["model"] == second["model"]
    for name in "random_weights", "bos", "seed", "forced", "method", "metric", "steps", "unequal":
        assert first["arguments"][name] == second["arguments"][name]

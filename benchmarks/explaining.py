"""`explain` on prompts that chose none of its rules: GPT-2's name movers, and the default contrast beside others.

python -m benchmarks.explaining name-movers
python -m benchmarks.explaining contrasts [MODEL]

The prompts are model-written.
"""

import sys
from dataclasses import replace
from functools import partial
from math import inf
from statistics import median

import edgewise
from benchmarks.measuring import GPT2, Row, seconds
from edgewise.models.loading.language_model import load_model
from edgewise.options.explain import ExplainOptions
from edgewise.pipeline.explaining.prompts import read_prompts
from edgewise.pipeline.explaining.stages import explain_pair
from edgewise.progress import ignore_progress
from edgewise.tasks.registry import ordinary_lines

NAME_MOVING = [
    (
        "After Sarah and David left the office, David handed the keys to",
        "After Peter and Laura finally left the old office building, Kevin handed the keys to",
        " Sarah",
    ),
    (
        "While Mark and Emily were working at the school, Mark gave a book to",
        "While Susan and Brian were working late at the local school, Alice gave a book to",
        " Emily",
    ),
    (
        "Then, Alice and Bob had a long argument. Afterwards Bob said to",
        "Then, Alice and Bob had a very long and bitter argument. Afterwards Alice said to",
        " Alice",
    ),
    (
        "Friends Paul and Rachel found a ring at the garden. Rachel gave it to",
        "Last week, my good friends Eric and Jane found a ring at the garden. Steve gave it to",
        " Paul",
    ),
    (
        "When Kate and James got a snack at the station, Kate decided to give it to",
        "When Kate and James got a snack at the station, the young woman behind the counter decided to give it to",
        " James",
    ),
    (
        "When Daniel and Lisa arrived at the hospital, Lisa passed the bottle to",
        "When the two of them arrived at the hospital, somebody passed the bottle to",
        " Daniel",
    ),
    (
        "Then, Michael and Jessica went to the park. Michael threw the ball to",
        "It was a cold and rainy day, and there was nobody in the house who wanted to",
        " Jessica",
    ),
    (
        "After lunch, Andrew and Helen went to the house. Helen sent a letter to",
        "After a quick lunch, George and Helen went back to the house. Helen sent a letter to",
        " Andrew",
    ),
]
"""A prompt, a longer contrast, and the indirect object, which is not always the top prediction."""
PROMPTS = [
    NAME_MOVING[0][0],
    NAME_MOVING[1][0],
    "Michael Jordan plays the sport of",
    "In Japan, most people speak",
    "The opposite of hot is",
    "one, two, three, four,",
    "The siege lasted from the year 1421 to the year 14",
    "Ms Halvorsen runs the shop. Everyone likes Ms Hal",
    "The girls who met the teacher taught",
    "for i in range(10):\n    print(",
]


def explain() -> list[Row]:
    model, (prompt, contrast, answer) = edgewise.PatchableModel(GPT2), NAME_MOVING[0]
    explained = partial(edgewise.explain, prompt, model, answer=answer, progress=False)

    def best(**options: str) -> float:
        return min(seconds(lambda: explained(**options)) for _ in range(2))

    nodes = explained(contrast=contrast).summary["nodes"]
    ranks, effects = {x["name"]: i for i, x in enumerate(nodes, 1)}, {x["name"]: x["effect"] for x in nodes}
    return [
        Row("explain on a loaded GPT-2, IOI with a longer contrast", best(contrast=contrast), "s", most=5),
        Row("  the rank of the name mover a9.h9", ranks.get("a9.h9", inf), "", most=5),
        Row("  the effect of the negative name mover a10.h7", effects.get("a10.h7", inf), "log-odds", most=0),
        Row("  with the default contrast", best(), "s", most=5),
    ]


def name_movers() -> None:
    model = edgewise.PatchableModel(GPT2)
    for prompt, contrast, answer in NAME_MOVING:
        found = edgewise.explain(prompt, model, contrast=contrast, answer=answer, progress=False).summary
        print(f"{prompt!r} -> {answer!r}, where the model says {found['prompt']['reply']['token']!r}")
        for place, node in enumerate(found["nodes"], 1):
            if node["name"] in ("a9.h9", "a10.h7"):
                figures = ", ".join(f"{key} {node[key]:+.2f}" for key in ("effect", "lost", "restored"))
                tokens = f"promotes {node['promotes'][0]!r}, suppresses {node['suppresses'][0]!r}"
                at = f"{len(found['prompt']['tokens']) - 1 - node['position']} from the end"
                print(f"    {place}. {node['name']} at {node['token']!r} ({at}): {figures}; {tokens}", flush=True)


def contrasts(name: str = GPT2) -> None:
    model, results = load_model(name), {}
    ordinary, padding = model.tokenizer.bare(" ".join(ordinary_lines()[:3])), (model.tokenizer.pad,) * 64
    for prompt in PROMPTS:
        asked = read_prompts(model, ExplainOptions.of(prompt=prompt))
        own, first, n = asked.pair.clean, asked.text.start, len(asked.text)
        rows = {
            "the deciding tokens swapped": own,
            "ordinary text": own[:first] + ordinary[:n],
            "ordinary text, and the last token": own[:first] + ordinary[: n - 1] + own[-1:],
            "padding, and the last token": own[:first] + padding[: n - 1] + own[-1:],
        }
        for kind, row in rows.items():
            tried = asked._replace(pair=replace(asked.pair, corrupted=row))
            results.setdefault(kind, []).append(found := explain_pair(model, tried, False, 512, ignore_progress))
            if found.swaps:
                print(f"{prompt!r} -> {found.answer!r}, against {found.contrast.text!r}", flush=True)
    for kind, each in results.items():
        changed = sum(found.contrast.predictions[0].token != found.answer for found in each)
        fall = median(found.prompt.log_odds - found.contrast.log_odds for found in each)
        size, keeps = median(x.circuit.size for x in each), median(x.sizes[0].keeps or 0 for x in each)
        print(
            f"{kind}: the prediction changes in {changed} of {len(each)}. Medians: a fall of {fall:.1f} in log-odds, "
            f"a circuit of {size:.0f} sites, and {keeps:.0%} kept by the top 20."
        )


if __name__ == "__main__":
    {"name-movers": name_movers, "contrasts": contrasts}[sys.argv[1]](*sys.argv[2:])

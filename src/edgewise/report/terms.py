"""The terms that a page uses, each of which it explains under the first text that has it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from edgewise.circuits.soft import sign_sentence
from edgewise.store.summaries import Summary
from edgewise.text import and_list

_HEAD = r"\ba(\d+)\.h(\d+)\b"
_EDGE = r"([\w.]+)->([\w.]*\w)(?:<(\w+)>)?"
_INPUTS = {"q": "the query of ", "k": "the key of ", "v": "the value of "}
_ABLATIONS = {"corrupted": "its value on the corrupted prompt", "zero": "zero", "mean": "its mean over the examples"}


class Term(NamedTuple):
    name: str
    pattern: str  # a regular expression that Python and JavaScript read alike
    meaning: str
    needs: str = ""  # words for other terms, which are explained along with this one


_FIXED = [
    Term(
        "knockout",
        r"\b[Kk]nock(outs?|(ed|ing) out)\b",
        "Running the model with some edges ablated, on examples that played no part in choosing those edges.",
    ),
    Term(
        "dissociation, D",
        r"\b[Dd]issociation\b|\bD\b",
        "The damage that knocking out a subtask's own edges does to it, minus the damage to the other subtask, "
        "averaged over the two. It is 0 if no knockout tells them apart.",
        "damage",
    ),
    Term(
        "damage",
        r"\b[Dd]amage\b",
        "How far a knockout moves the model's prediction, where 1 is as far as corrupting the prompt does.",
    ),
    Term(
        "stability",
        r"\b[Ss]tability\b",
        "The mean similarity of two subtasks' scores. At 1, every subtask ranks the edges alike.",
    ),
    Term(
        "likeness of scores",
        r"\b[Ll]ikeness\b",
        "A correlation over all edges' scores. Nearly all edges do nothing, so it can be high where circuits differ.",
    ),
    Term(
        "noise ceiling",
        r"\b([Nn]oise )?ceilings?\b",
        "How similar two samples of the same subtask are. No two subtasks can be expected to be more similar.",
    ),
    Term(
        "family, α",
        r"\b[Ff]amil(y|ies)\b|α",
        "Join every two subtasks whose scores are at least α alike. Each connected group is a family, so a higher α "
        "gives more and smaller families.",
    ),
    Term("resample", r"\bresamples?\b", "A repeat of the analysis, with as much noise added as the examples show."),
    Term("block", r"\bblocks?\b", "One of the equal parts into which the examples are split, to measure their noise."),
    Term(
        "Mantel r",
        r"\bMantel\b",
        "The correlation, over pairs of subtasks, between how far apart their scores are and how far apart their "
        "accuracies are. Its p-value comes from shuffling the subtasks.",
    ),
    Term(
        "Spearman's ρ",
        r"ρ|\b[Ss]pearman\b",
        "A correlation of ranks: 1 if two lists agree, and 0 if they are unrelated.",
    ),
    Term(
        "Definition 4",
        r"\bDefinition 4\b",
        "Stability as the circuit stability paper defines it, which also pairs each subtask with itself.",
    ),
    Term(
        "faithfulness",
        r"\b[Ff]aithful(ness)?\b",
        "How much of the model's behaviour a circuit keeps when every other edge is ablated: 1 for all, 0 for none.",
    ),
    Term(
        "corrupted prompt",
        r"\bcorrupted\b",
        "A prompt like the clean (original) one, but with another answer. The two make a pair.",
    ),
    Term(
        "recovery",
        r"\b[Rr]ecover(s|y|ies)\b",
        "Run the corrupted prompt, and patch in one activation from the clean run. Recovery is how far that moves the "
        "metric from its corrupted value (0%) to its clean one (100%).",
    ),
    Term("swap", r"\bthe swap\b", "The tokens at which the clean and the corrupted prompt differ."),
    Term("kl", r"\b(joint-)?kl\b", "The KL divergence from the intact model's prediction of the answer, in nats."),
    Term("logit-diff", r"\blogit-diff\b", "The logit of the right answer minus that of the wrong one."),
    Term("prob-diff", r"\bprob-diff\b", "The probability of the right answers minus that of the wrong ones."),
    Term(
        "eap, eap-ig",
        r"\beap(-ig)?\b",
        "Edge attribution patching estimates every edge's score at once, from gradients. eap-ig averages those "
        "between the corrupted and the clean prompt.",
    ),
    Term(
        "fisher",
        r"\b[Ff]isher\b",
        "Fisher scores estimate, from gradients, the KL divergence that ablating each edge causes.",
    ),
    Term("nat", r"\bnats?\b", "The unit of a loss that is measured with the natural logarithm."),
]


_CHANNEL = Term(
    "node",
    r"\b[Nn]odes?\b|\.[bcn]\d+\b",
    "A part of the network, named by its module: fc.n3 is neuron 3 of fc, conv.c3 is channel 3 of conv, and conv.b3 is "
    "its block 3 of neighbouring channels. All count from 0. input and logits (the output) are nodes too.",
)


class Glossary:
    """Remembers which terms a page has explained so far. A chart by itself has no `summary`, and explains none."""

    def __init__(self, summary: Summary | None) -> None:
        self._left = [*_terms_with_examples(summary), *_FIXED] if summary else []

    def new_in(self, texts: Iterable[str]) -> list[Term]:
        """The terms that `texts` are the first to use, in the order of their use."""
        text = "\n".join(texts)
        starts = {term: match.start() for term in self._left if (match := re.search(term.pattern, text))}
        self._left = [term for term in self._left if term not in starts]
        return [each for term in sorted(starts, key=starts.__getitem__) for each in (term, *self.new_in([term.needs]))]


def _terms_with_examples(summary: Summary) -> Iterator[Term]:
    """Their examples are the page's own: the first of each kind that the findings name."""
    stored = dict(summary)
    text = " ".join([*summary.findings, *(top.edge for top in stored.get("top_edges", ()))])
    arguments: dict[str, Any] = dict(stored.get("arguments", {}))
    by_channel = bool(getattr(stored.get("graph"), "layers", ()))
    parts = "neurons or channels" if by_channel else "attention heads and MLPs"
    yield Term(
        "circuit",
        r"\b[Cc]ircuits?\b",
        f"How much the model relies on each connection between its parts ({parts}) to do a task.",
    )
    yield Term("subtask", r"\b[Ss]ubtasks?\b", f"One version of the task.{_subtask_example(stored, text)}")
    yield _CHANNEL if by_channel else _node(text, stored.get("graph"))
    if edge := min(re.finditer(_EDGE, text), key=lambda match: ".h" not in match[0], default=None):
        example = f" {edge[0]} carries the output of {edge[1]} to {_INPUTS.get(edge[3], '')}{edge[2]}."
    else:
        example = " m0->logits carries the output of m0 to the logits."
    inputs = "A head has three inputs: <q>, <k> and <v> are its query, key and value."
    if by_channel:
        inputs = "logits<3> is the logit of class 3, and <a> and <b> are the two terms of a sum."
    yield Term("edge", r"\b[Ee]dges?\b", f"A connection from one node to a later one.{example} {inputs}", "node")
    if "method" in arguments or "metric" in stored:
        yield from _score(str(stored.get("metric") or arguments.get("metric")), arguments)
    if "target_gap" in arguments or "models" in stored:
        yield Term(
            "gap", r"\b[Gg]aps?\b", "The model's loss on new sequences, minus the least that any model can have."
        )


def _node(text: str, graph: Any) -> Term:
    name, layer, head = match.group(0, 1, 2) if (match := re.search(_HEAD, text)) else ("a1.h0", "1", "0")
    sources = getattr(graph, "sources", ["m0"])
    mlp = f", and m{layer} is that layer's MLP" if any(re.fullmatch(r"m\d+", node) for node in sources) else ""
    meaning = f"Attention head {head} of layer {layer}{mlp}. Both numbers count from 0."
    for letter, kind in ("a", "attention, taken whole"), ("s", "mixer, such as a state-space layer"):
        if whole := next((node for node in sources if re.fullmatch(rf"{letter}\d+", node)), None):
            meaning += f" {whole} is layer {whole[1:]}'s {kind}."
    if "n0a" in sources:
        meaning += " n0a and n0m are the norms after layer 0's attention and MLP, which restart the residual stream."
    meaning += " These parts are the nodes, along with input (the tokens' embedding) and logits (the output)."
    return Term(name, rf"{_HEAD}|\bm\d+\b|\b[Nn]odes?\b|\b[Hh]eads?\b", meaning)


def _score(metric: str, arguments: dict[str, Any]) -> Iterator[Term]:
    replacement = _ABLATIONS.get(arguments.get("ablation", ""), _ABLATIONS["corrupted"])
    yield Term(
        "score",
        r"\b[Ss]cores?\b" if "method" in arguments else r"\b(exact|edge's) scores?\b",
        f"How much the metric ({metric}) changes when one edge is ablated: what it carries is replaced by "
        f"{replacement}. {sign_sentence(arguments.get('method', 'exact'), metric)}",
        f"{metric} {replacement}",
    )


def _subtask_example(stored: dict[str, Any], findings: str) -> str:
    """What one subtask's name stands for, going by its labels and the end of a prompt."""
    rows = {row.name: row for row in stored.get("subtasks", ())}
    samples = {each.subtask: each for each in reversed(stored.get("examples") or stored.get("samples") or ())}
    if not rows:
        return ""
    name = min(rows, key=lambda each: (each not in samples, f"{findings} {each} ".index(f" {each} ")))
    facts = []
    if labels := [f"{label} = {value}" for label, value in rows[name].labels.items() if value != name]:
        facts.append(f"has {and_list(labels)}")
    if (sample := samples.get(name)) and not getattr(stored.get("task"), "sample", None):
        last_line = sample.prompt.strip().rpartition("\n")[2]
        asked = sample.prompt.strip()[-100:] if len(last_line) < 5 else last_line[-100:]
        facts.append(f"one of its prompts ends “{asked}”, with the answer “{sample.answer.strip()[:40]}”")
    subject = f" The one called {name} " if labels else f" In the one called {name}, "
    return f"{subject}{', and '.join(facts)}." if facts else ""

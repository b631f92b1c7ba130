"""Every argument of every public function refuses a value of the wrong type, and names itself."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch

import edgewise
from edgewise import EdgewiseError
from edgewise.options.groups import AnalysisOptions, ScoringOptions
from tests import tiny
from tests.patchable.coders import Plain

MODEL = tiny.model("gpt2")
OBJECTS = {"model": MODEL.source, "tokenizer": MODEL.tokenizer.inner}
ADDITION = OBJECTS | {"task": "addition"}
IDS = torch.tensor([[0, 5, 6]])
ONLY_IF_NEEDED = {("evaluate", "task"), *(("example_scores", name) for name in ("model", "tokenizer", "task"))}
PROMPTED = "tokens", "logits", "top_tokens", "generate", "activations", "attention"
SMALL = {"digits": 2, "n": 2, "shots": 0, "steps": 1, "progress": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return edgewise.stability(**ADDITION, **SMALL, knockouts=False, out=tmp_path_factory.mktemp("arguments") / "run")


def calls(run, tmp_path):
    """Each function, with arguments that it accepts."""
    a, b = run.subtasks.index[:2]
    patchable = edgewise.PatchableModel(**OBJECTS)
    return {
        **{name: (getattr(edgewise, name), ADDITION) for name in ("circuit", "stability", "patch", "discover")},
        "track": (edgewise.track, ADDITION | {"model": [MODEL.source, tiny.hugging_face("gpt2", 1)]}),
        "reproduce": (edgewise.reproduce, OBJECTS | {"recipe": "addition", "quick": True}),
        "reproduce dyck": (edgewise.reproduce, {"recipe": "dyck", "quick": True}),
        "reproduce chain": (edgewise.reproduce, OBJECTS | {"recipe": "chain-of-thought", "quick": True}),
        "train": (edgewise.train, {"steps": 1}),
        "explain": (edgewise.explain, OBJECTS | {"prompt": "a b"}),
        "inspect": (edgewise.inspect, OBJECTS),
        "attribute": (edgewise.attribute, {"model": MODEL.source, "clean": IDS, "corrupted": IDS + 1, "metric": "kl"}),
        "analyze": (edgewise.analyze, {"run": run}),
        "compare": (edgewise.compare, {"runs": {"a": run, "b": run}}),
        "evaluate": (edgewise.evaluate, {"run": run, "top": 5}),
        "prune": (edgewise.prune, {"run": run}),
        "export": (edgewise.export, {"run": run, "to": tmp_path / "a.json"}),
        "load": (edgewise.load, {"path": run.path}),
        "read_mib": (edgewise.read_mib, {"path": tmp_path / "a.json"}),
        "PatchableModel": (edgewise.PatchableModel, OBJECTS),
        **{name: (getattr(patchable, name), {"prompt": "a"}) for name in PROMPTED},
        "with_features": (patchable.with_features, {"autoencoders": {"m0": Plain(24)}}),
        "score_features": (patchable.with_features({"m0": Plain(24)}).score_features, {"task": "addition"}),
        "Run.circuit": (run.circuit, {}),
        "differences": (run.differences, {"a": a, "b": b}),
        "specific": (run.specific, {"a": a, "b": b}),
        "example_scores": (run.example_scores, {}),
        "position_scores": (run.position_scores, {}),
        "top": (run.circuit().top, {}),
        "overlap": (run.circuit().top().overlap, {}),
        "containment": (run.circuit().top().containment, {}),
        "Prompting": (edgewise.Prompting, {}),
        "Example": (edgewise.Example, {"clean": "a", "answer": "b"}),
        "Problem": (edgewise.Problem, {"question": "a", "answer": "b"}),
    }


def test_no_public_function_is_left_out(run, tmp_path):
    functions = {name for name in edgewise.__all__ if inspect.isfunction(getattr(edgewise, name))}
    assert functions <= calls(run, tmp_path).keys()


def test_every_argument_refuses_a_value_of_the_wrong_type(run, tmp_path):
    faults = []
    for title, (function, given) in calls(run, tmp_path).items():
        for name, parameter in inspect.signature(function).parameters.items():
            if name == "spans" or (title, name) in ONLY_IF_NEEDED:  # these are checked where they are used
                continue
            wrong = [object()]
            if isinstance(parameter.default, int | float):
                wrong += ["False", "1", None, 0 if isinstance(parameter.default, bool) else True]
            for value in wrong:
                try:
                    partial(function, **given)(**{name: value})
                    faults.append(f"{title}({name}={value!r}) is accepted")
                except EdgewiseError as error:
                    if name not in str(error) and "object" not in str(error) and repr(value) not in str(error):
                        faults.append(f"{title}({name}={value!r}) is refused for another reason: {error}")
                except Exception as error:
                    faults.append(f"{title}({name}={value!r}) raises {error!r}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_weights": "False"}, "random_weights must be True or False, not 'False'"),
        ({"chat": "false"}, "chat must be True or False"),
        ({"knockouts": "no"}, "knockouts must be True or False"),
        ({"forced": "no"}, "forced must be True or False"),
        ({"alpha": "0.5"}, "alpha must be a number, -1 or more and at most 1, not '0.5'"),
        ({"out": 3}, "out must be a path, not 3"),
    ],
)
def test_the_message_names_the_argument_and_its_type(options, message):
    with pytest.raises(EdgewiseError, match=message):
        edgewise.stability(**ADDITION, **SMALL, **options)


def test_no_path_is_refused():
    with pytest.raises(EdgewiseError, match="path must be a path, not None"):
        edgewise.load(None)


def test_numpys_scalars_are_taken_as_pythons():
    assert ScoringOptions(chat=np.True_).chat is True
    assert type(AnalysisOptions(alpha=np.float32(0.5)).alpha) is float

"""The paper's thesis: does a circuit that is unlike those of the right answers foretell an error?

The run has sums of up to two digits, and the new prompts have an operand of three or four. A user would not know their
answers, so each is scored along the model's own reply. Its distance is one minus the mean correlation of its profile
with those of the five nearest examples that the run got right.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import edgewise
from benchmarks.ground_truth.tasks import MODELS
from benchmarks.measuring import Row
from edgewise.circuits.soft import ExampleScores
from edgewise.engine.pairs import nearest_in_length, noisy_to_clean
from edgewise.engine.responses import respond
from edgewise.methods.experiment import Experiment
from edgewise.methods.scoring import score_examples
from edgewise.models.loading.language_model import LanguageModel, load_model
from edgewise.options.fields import NewIn
from edgewise.options.groups import ScoringOptions
from edgewise.store.folder import Folder, Piece
from edgewise.tasks.builtin.reasoning import addition
from edgewise.tasks.task import Subtask, Task

FOLDER = Folder(Path("runs/discovery"))
NEW_CELLS, PER_CELL, NEAREST = ("1+3", "3+1", "2+3", "3+2", "3+3", "4+1", "4+2"), 32, 5


def thesis() -> Iterator[Row]:
    options = {"digits": 2, "n": 24, "method": "fisher", "device": "cpu", "progress": False}
    run = edgewise.circuit("addition", MODELS["SmolLM2"], out=NewIn(FOLDER.path), **options)
    kept = [part for result in run._scores.scored() for part in result.kept_examples(Folder(run.path))]
    was_right = run.example_scores()["correct"].to_numpy(bool)
    right = ExampleScores.joined(kept).sketches[was_right].astype(np.float32)
    new = _new_prompts()
    is_wrong, cells = ~new["correct"], new["cell"]
    likeness = np.sort(new["sketches"].astype(np.float32) @ right.T)[:, -NEAREST:].mean(1)
    signs = {"distance": 1 - likeness, "doubt": np.log(-new["log_p"]), "length": new["length"]}

    yield Row(f"SmolLM2: right answers among the run's {len(was_right)}", len(right), "")
    yield Row(f"errors among {len(is_wrong)} new prompts", is_wrong.sum(), "")
    resamples = np.random.default_rng(0).integers(len(is_wrong), size=(1000, len(is_wrong)))

    def areas(sign: np.ndarray) -> np.ndarray:
        return np.array([roc_auc_score(is_wrong[some], sign[some]) for some in resamples])

    def with_interval(name: str, value: float, resampled: np.ndarray) -> Row:
        low, high = np.quantile(resampled, [0.025, 0.975])
        return Row(f"{name} ({value:.3f}: {low:.3f} to {high:.3f})", value, "")

    mixed = [cells == cell for cell in np.unique(cells) if 0 < is_wrong[cells == cell].mean() < 1]
    for name, sign in signs.items():
        yield with_interval(f"AUROC of {name}", roc_auc_score(is_wrong, sign), areas(sign))
        yield Row("  within a cell, on average", np.mean([roc_auc_score(is_wrong[m], sign[m]) for m in mixed]), "")
    without, with_distance = (_fitted([signs[n] for n in names], is_wrong) for names in (("doubt", "length"), signs))
    before, after = (roc_auc_score(is_wrong, each) for each in (without, with_distance))
    yield with_interval("doubt and length together", before, areas(without))
    yield with_interval("all three", after, areas(with_distance))
    yield with_interval("  what distance adds", after - before, areas(with_distance) - areas(without))


def _fitted(signs: list[np.ndarray], is_wrong: np.ndarray) -> np.ndarray:
    """Logistic regression's prediction for each prompt, from the other nine folds."""
    fit, folds = (
        make_pipeline(StandardScaler(), LogisticRegression()),
        StratifiedKFold(10, shuffle=True, random_state=0),
    )
    return cross_val_predict(fit, np.column_stack(signs), is_wrong, cv=folds, method="decision_function")


def _new_prompts() -> dict[str, np.ndarray]:
    task, model, parts = addition(digits=4), None, []
    for number, cell in enumerate(each for each in task.subtasks if each.name in NEW_CELLS):
        name = f"thesis/{cell.name}-{PER_CELL}"
        if FOLDER.read_piece(name) is None:
            model = model or load_model(MODELS["SmolLM2"], device="cpu")
            FOLDER.write_piece(name, Piece(_score_cell(model, task, cell), {}))
        parts.append(FOLDER.read_piece(name).tensors | {"cell": np.full(PER_CELL, number)})
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@torch.no_grad()
def _score_cell(model: LanguageModel, task: Task, cell: Subtask) -> dict[str, np.ndarray]:
    tokenizer = model.tokenizer
    drawn = [nearest_in_length(task.candidates(cell, i, seed=0, blocks=1), tokenizer, "kl") for i in range(PER_CELL)]
    responses = respond(model, drawn, task.prompting, False, 8, 512)
    pairs, log_p = [], []
    for index, (example, response) in enumerate(zip(drawn, responses, strict=True)):
        pair = noisy_to_clean(index, replace(example, answer=response.text), tokenizer, "kl", "align")
        logits = model.source(torch.tensor([pair.clean]), logits_to_keep=len(pair.answer)).logits[0]
        log_p.append(float(logits.log_softmax(-1)[range(len(pair.answer)), list(pair.answer)].sum()))
        pairs.append(pair.placed(cell.name, 1))
    scores = score_examples(Experiment(model.transformer, pairs, "kl", 512), ScoringOptions(method="fisher"))
    return {
        "sketches": scores.sketches,
        "correct": np.array([response.grade.correct for response in responses]),
        "log_p": np.array(log_p),
        "length": np.array([pair.prompt_length for pair in pairs]),
    }

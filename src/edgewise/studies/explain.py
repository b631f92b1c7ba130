"""`explain`: the circuit behind one prediction."""

from typing import cast

from edgewise.errors import EdgewiseError
from edgewise.findings.explain import explanation_findings, explanation_notices, explanation_title
from edgewise.models.loading.folders import pinned, short_name
from edgewise.options.explain import ExplainOptions
from edgewise.options.fields import command
from edgewise.options.groups import DEFAULT_MODEL, ModelSpec
from edgewise.pipeline.plan import is_classifier
from edgewise.progress import ProgressCallback, ProgressDisplay
from edgewise.records import digest
from edgewise.store.explanation import Explanation, ExplanationSummary
from edgewise.store.folder import Piece
from edgewise.store.store import Key, Work, open_store, require_free
from edgewise.studies.results import Result, publish, with_command
from edgewise.tasks.examples import require_text


@command(ExplainOptions)
def explain(options: ExplainOptions) -> Result:
    """Find the nodes that carry a language model's prediction on one prompt, each at its token, and test their circuit.

    The prediction is the model's own, or `answer`. It is set against a `contrast` of any length, which by default is
    the prompt with the tokens that decide the answer swapped. The options are the flags of `edgewise explain`.
    """
    for name in ("prompt", "contrast", "answer"):
        if (text := getattr(options, name)) is not None:
            require_text(f"The {name}", text)
    source = DEFAULT_MODEL if options.model is None else pinned(options.model)
    if is_classifier(source):
        raise EdgewiseError("`explain` needs a language model. For a classifier, use `circuit` on a few examples.")
    require_free(options.out)
    # These import PyTorch, which takes seconds, so any mistake in the options has been reported by now.
    from edgewise.models.devices import within_memory
    from edgewise.models.loading.language_model import LanguageModel
    from edgewise.pipeline.explaining.prompts import read_prompts
    from edgewise.pipeline.explaining.stages import explain_pair
    from edgewise.workers.scorer import describe_model, load_scorer

    spec = ModelSpec(source, options.tokenizer, options.scoring, options.hardware, precise=True)
    scorer, progress = load_scorer(spec), ProgressDisplay(options.progress)
    model = cast(LanguageModel, scorer.model)
    asked, info = read_prompts(model, options), describe_model(True, scorer).named_as_in(spec)

    def explained(_: object, step: ProgressCallback) -> Explanation:
        return explain_pair(model, asked, options.neurons, scorer.batch_tokens, step)

    def job() -> Piece:
        with progress.bar("Patching", passing=True) as on_progress:
            return Piece({}, within_memory(scorer, explained, ["The prompt"], len, str, on_progress).to_json())

    name, prompts = short_name(info.record.name), digest([asked.pair, scorer.engine.reading_digest(options.prompt)])
    key = Key(
        {"command": "explain", "model": info.checksum, "dtype": model.dtype, "the prompts or the answer": prompts}
    )
    with open_store(options.out, f"explain {options.prompt[-30:]} {name}", key, progress.say) as store:
        found = Explanation.model_validate(store.map("explained", [Work(options.neurons, job)])[0].record)
        summary = ExplanationSummary(
            **dict(found),
            command="explain",
            title=explanation_title(options.prompt, name),
            arguments={"bos": options.scoring.bos, "chat": options.scoring.chat, "neurons": options.neurons},
            model=info.record,
            findings=list(explanation_findings(found)),
            notices=[*info.notices, *asked.notices, *explanation_notices(found)],
        )
        summary = with_command(summary, options)
        return Result(summary, publish(summary, store.folder))

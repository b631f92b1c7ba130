"""Does DistilBERT judge sentiment with the same circuit when the sentence is negated? The sentences are model-written.

python examples/negation.py [MODEL] [N]
"""

import random
import sys
from itertools import product

import edgewise

THINGS = ["film", "story", "acting", "ending", "music", "script", "cast", "show"]
OPPOSITES = [("good", "bad"), ("great", "awful"), ("funny", "dull"), ("beautiful", "ugly"), ("clever", "stupid")]
OPPOSITES += [("wonderful", "terrible"), ("exciting", "boring"), ("brilliant", "horrible"), ("strong", "weak")]
ADVERBS = {"really": 0, "truly": 0, "not": 1, "never": 1}  # 1 turns the sentiment around


def rows(adverb: str, n: int) -> list[dict[str, object]]:
    """A sentence is corrupted with the opposite adjective. All have equally many tokens."""
    made = []
    for i, (thing, pair) in enumerate(random.Random(adverb).sample(list(product(THINGS, OPPOSITES)), n)):
        clean, corrupted = (f"the {thing} was {adverb} {pair[(i + j) % 2]} ." for j in (0, 1))
        made.append({"text": clean, "corrupted": corrupted, "label": (1 + i + ADVERBS[adverb]) % 2, "subtask": adverb})
    return made


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    n = int(sys.argv[2]) if len(sys.argv) > 2 else 60
    task = [row for adverb in ADVERBS for row in rows(adverb, n)]
    run = edgewise.stability(task, model, out="runs/negation")
    print(run, run.dissociation.round(2), run.subtasks[["n", "accuracy"]], sep="\n\n")
    print(run.differences("really", "not").query("kind == 'head'").head(3))
    print(f"\nThe report is {run.path / 'report.html'}")

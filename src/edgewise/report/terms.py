"""The terms that a page defines where the pointer or the keyboard's focus rests on them. Each has one meaning."""

TERMS = {
    r"[Ee]dges?": "An edge carries one node's output to the input of a later node. The edge a->b goes from a to b.",
    r"[Aa]blat\w+|[Pp]atch(?:ing|ed)": (
        "To ablate or patch a node or an edge is to replace what it carries, by default with its value on the "
        "corrupted prompt."
    ),
    r"[Kk]nock(?:outs?|ing out|ed out)": (
        "A knockout ablates some edges or nodes and keeps the rest. It is judged on examples that played no part in "
        "choosing them."
    ),
    r"corrupted prompts?|corrupting|corruption": "A corrupted prompt is like the prompt, but has another answer.",
    r"[Dd]amage": "Damage is how far a knockout moves the prediction, where 1 is as far as corrupting the prompt does.",
    r"dissociation D|D": (
        "The dissociation D is the damage that knocking out one side's own edges does to it, minus the damage to the "
        "other side, averaged over the two. It is 0 for one circuit, and 1 for two separate ones."
    ),
    r"margin": "The margin is the D above which two circuits count as different.",
    r"[Ff]aithfulness": (
        "Faithfulness is how much of the model's behaviour a circuit keeps when every other edge is ablated. The whole "
        "model has 1, and the empty circuit 0."
    ),
    r"[Ss]imilarity": (
        "Similarity is the paper's measure of two sets of scores: by default Spearman's ρ over all edges. Nearly all "
        "edges do nothing, so it can be high where the circuits differ."
    ),
    r"[Ll]ikeness": (
        "Likeness compares two sets of scores on a scale where 0 is what any two texts have in common, and 1 is what "
        "two samples of one subtask have. It follows how the prompts look, and so is no verdict."
    ),
    r"[Ss]tability": "Stability is the mean similarity of two subtasks' scores, and is 1 if all rank the edges alike.",
    r"(?:noise )?ceiling": "The noise ceiling is what the same measure gives for two samples of one subtask.",
    r"[Ff]amil(?:y|ies)|α": "A family is the paper's group of subtasks, joined by a chain of pairs at α or above.",
    r"(?:median|lowest) gap": "The gap is the loss on unseen sequences, minus the least that their language allows.",
    r"IO|S1|S2": "IO is the indirect object, and the answer. S1 and S2 are the subject's first and second mention.",
    r"Mantel": "Mantel's test correlates two tables of distances. Its p-value comes from shuffling the subtasks.",
    r"direct effect": "A node's direct effect is that of patching it for the output alone, past all later nodes.",
}
"""Each meaning, by a regular expression for browser/hover.js."""

"""Tiny random models of every family, built from the real config classes, and a tokenizer for them."""

from collections.abc import Hashable
from functools import cache
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from edgewise.engine.pairs import Pair
from edgewise.models.loading.language_model import load_model

MERGES = [("Ġ", "1"), ("Ġ", "2"), ("Ġ", "="), ("Ġ", "+"), ("1", "7"), ("5", "0"), ("17", "50"), ("Ġ", "Ġ")]
SPECIAL = ["<s>", "</s>"]
VOCAB = len(SPECIAL) + 256 + len(MERGES)
CHAT = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"

_IDS = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
_SIZES = _IDS | {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
# head_dim × heads ≠ d_model, and windows and caps are small enough to bite.
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 8}
_SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = _GROUPED | _SLIDING | {"query_pre_attn_scalar": 5, "final_logit_softcapping": 3.0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
_GPT2 = _IDS | {"n_embd": 24, "n_head": 4, "n_positions": 2048}
_ATTENTION_ONLY = {key: value for key, value in _SIZES.items() if key != "intermediate_size"} | {"head_dim": 8}
CONFIGS = {
    "gpt2": ("gpt2", _GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    "pythia": ("gpt_neox", _SIZES | {"rotary_pct": 0.7}),
    "neox-serial": ("gpt_neox", _SIZES | {"rotary_pct": 1.0, "use_parallel_residual": False}),
    "phi": ("phi", _SIZES | {"partial_rotary_factor": 0.7, "num_key_value_heads": 2}),
    "llama": ("llama", _GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", _GROUPED | {"num_key_value_heads": 1, "rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 3}),
    "qwen2": ("qwen2", _GROUPED | _SLIDING | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _GROUPED | _SLIDING | {"use_sliding_window": True}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", _GEMMA),
    "attention-only": ("attention_only", _ATTENTION_ONLY),
    "no-norm": ("attention_only", _ATTENTION_ONLY | {"norm": False}),
}


def tokenizer(**special):
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in MERGES)]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    inner.pre_tokenizer, inner.decoder = (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT} | special
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def hugging_face(family, seed=0, layers=3, **changes):
    """Tests of whole commands take fewer `layers` where depth changes nothing but their time."""
    kind, settings = CONFIGS[family]
    settings = settings | {"n_layer" if kind == "gpt2" else "num_hidden_layers": layers}
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][:layers]
    config = transformers.AutoConfig.for_model(kind, **(settings | changes))
    return randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)


@torch.no_grad()
def randomised(model, seed=0):
    """Every bias and norm gain is random too, since zeros and ones hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_(weight + 0.3 * noise if is_gain else 0.2 * noise)
    return model.eval()


SHARED = set()
"""The tiny models, tokenizers and folders that all tests share, and so none may change."""


@cache
def model(family, dtype="float64", **changes):
    loaded = load_model(hugging_face(family, **changes), tokenizer(), dtype=dtype)
    SHARED.update([loaded.source, loaded.tokenizer.inner])
    return loaded


def is_shared(source, tokenizer):
    return all(isinstance(each, Hashable) and each in SHARED | {None} for each in (source, tokenizer))


def log_likelihood(logits, target):
    """A metric function that uses everything that it is told."""
    chosen = logits.log_softmax(-1).gather(1, target.answer[:, None]).sum()
    return chosen - logits[0, target.wrong_answer[0]] + (logits * target.clean_logits).mean()


def pairs_for(metric):
    return pairs((1,)) if metric in ("logit-diff", "prob-diff") else pairs()


def pairs(answer_tokens=(1, 3, 2), seed=0):
    """Pairs with a common start, different prefixes and suffixes, and (prefix, suffix) both (5, 7) and (7, 5)."""
    rng = Random(seed)

    def draw(n):
        return tuple(rng.randrange(2, VOCAB) for _ in range(n))

    common, branch, made = (0, *draw(2)), draw(2), []
    for i, (prefix, suffix) in enumerate([(5, 7), (7, 5), (3, 4), (6, 3), (5, 6)]):
        start = (common + (branch if i < 2 else ()) + draw(prefix))[:prefix]
        answer, rest = draw(answer_tokens[i % len(answer_tokens)]), draw(suffix)
        clean = start + rest[: suffix - len(answer) + 1] + answer[:-1]
        corrupted = start + draw(1) + clean[prefix + 1 : prefix + 2] + draw(suffix - 2)
        made.append(Pair(i, clean, corrupted, answer, wrong=draw(1), right=draw(3)))
    return made


def in_blocks(pairs, n_blocks):
    return [pair.placed("", n_blocks) for pair in pairs]

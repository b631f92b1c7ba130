"""A tiny random model of every causal language model type in the installed transformers.

Each starts from its type's default config. A setting that the config has is replaced by the small value of the same
name in `_SMALL`, lists with one entry per layer keep a few layers of different kinds, and `_OVERRIDES` has the rest.
"""

import copy
import dataclasses
import warnings
from contextlib import contextmanager

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from tests.tiny import VOCAB

MODEL_TYPES = tuple(sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}))
# A second configuration of a type, by name: the type, and what differs from its first configuration.
VARIANTS = {
    "falcon-multi-query": ("falcon", {"multi_query": True}),
    "falcon-new-decoder": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-alibi": ("falcon", {"alibi": True, "parallel_attn": False, "bias": True}),
    "opt-post-norm": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}),
    "gemma4-keys-as-values": ("gemma4_unified_text", {"attention_k_eq_v": True}),
    "gemma4-experts": (
        "gemma4_text",
        {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}
_PUBLISHED_IN = {"ministral3": "mistral3"}
MAX_PARAMETERS = 5_000_000
D_MODEL, N_HEADS, D_HEAD, N_LAYERS, CONTEXT = 32, 4, 8, 4, 512

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers num_blocks"
_SMALL = {
    name: value
    for names, value in {
        # The stream, the MLPs and the vocabulary
        "hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim embed_dim": D_MODEL,
        "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size adapter_output_size": D_MODEL,
        "embedding_size input_embedding_size output_embedding_size hidden_size_per_layer_input": 16,
        "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff": 48,
        "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size": 48,
        "feed_forward_size": 48,
        "vocab_size vocab_size_per_layer_input unpadded_vocab_size": VOCAB,
        _DEPTHS + " encoder_layers num_encoder_layers": N_LAYERS,
        "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length": CONTEXT,
        "original_max_position_embeddings": CONTEXT,
        "is_decoder": True,
        # Attention
        "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads": N_HEADS,
        "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads": N_HEADS,
        "num_encoder_attention_heads": N_HEADS,
        "num_key_value_heads swa_num_key_value_heads kv_n_heads": 2,
        "head_dim d_head dim_head kv_channels swa_head_dim attention_head_size global_head_dim": D_HEAD,
        "qk_nope_head_dim qk_rope_head_dim v_head_dim query_pre_attn_scalar": D_HEAD,
        "kv_lora_rank q_lora_rank o_lora_rank": 16,
        "rotary_dim": 4,
        "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size": 4,
        "local_attention": 8,
        "use_sliding_window": True,
        "max_window_layers sliding_window_pattern no_rope_layer_interval": 2,
        "global_attn_every_n_layers global_attention_every_n_layers layer_group_size": 2,
        "num_kv_shared_layers num_nextn_predict_layers": 0,
        "index_head_dim indexer_head_dim": 16,
        "index_n_heads index_num_heads indexer_n_heads": 2,
        # Mixtures of experts
        "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts": 2,
        "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers": 1,
        "moe_intermediate_size expert_ffn_hidden_size router_hidden_size": 16,
        "shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 24,
        "mlp_only_layers": [0],
        # State-space and linear-attention mixers, which are twice as wide as the stream
        "mamba_n_heads mamba_num_heads linear_num_value_heads linear_num_heads": 4,
        "mamba_d_head mamba_head_dim": 16,
        "mamba_d_ssm": 2 * D_MODEL,
        "state_size mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim linear_head_dim": 8,
        "time_step_rank mamba_dt_rank chunk_size mamba_chunk_size": 4,
        "n_groups linear_num_key_heads attn_layer_period": 2,
        "attn_layer_offset": 1,
        "lru_width": D_MODEL,
        # Multipliers, since ones hide mistakes
        "embedding_multiplier scale_emb": 1.5,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.3,
        "logits_scaling logits_mup_width_multiplier": 1.3,
        "logit_scale": 0.7,
        "dim_model_base": 24,
        "attention_in_multiplier ssm_in_multiplier key_multiplier lm_head_multiplier": 1.2,
        "attention_out_multiplier": 0.8,
        "ssm_out_multiplier": 0.6,
        # Vision towers and their projectors
        "out_hidden_size vision_output_dim projector_input_dim projector_output_dim projector_hidden_size": D_MODEL,
        "text_hidden_size audio_hidden_size hidden_dim projection_dim image_token_embed_dim base_channels": D_MODEL,
        "latent_channels codebook_dim output_channels global_projector_dim": D_MODEL,
        "alignment_intermediate_size codebook_size num_embeddings": 64,
        "depth num_global_layers": 1,
        "position_embedding_size num_position_embeddings": 16,
        # Other tables and adapters
        "adapter_rank laurel_rank hc_lowrank prompt_mid_dim pronunciation_embed_dim shape_embed_dim": 8,
        "pronunciation_vocab_size shape_vocab_size": VOCAB,
    }.items()
    for name in names.split()
}
# None usually means that a feature is off, or that a size is derived. These are set even so.
_SET_IF_NONE = {"num_key_value_heads", "head_dim", "sliding_window", "num_experts", "num_experts_per_tok"}
_SET_IF_NONE |= {"n_routed_experts", "n_group", "topk_group", "moe_intermediate_size"}

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 16}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_SHARED_KEYS = _SLIDING | {"global_head_dim": 2 * D_HEAD, "num_kv_shared_layers": 2}
# The indexer leaves tokens out. With few heads many of its scores are 0, and `topk` breaks such ties by a row's length.
_LANES = _INDEXER | {"indexer_budget": 4, "indexer_compress_ratio": 2, "indexer_n_heads": 16}
_NGRAMS = {"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 1}
# A dictionary for a sub-config is merged into what the rules give. The cache is off where it breaks the
# forward pass or, being updated in place, the backward pass.
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": VOCAB - 1}},
    "cohere2_moe": _SPARSE,
    "cohere_compass_text": _SLIDING
    | {"rope_parameters": dict.fromkeys(_SLIDING["layer_types"], _ROPE | {"mrope_section": [1, 1, 2]})},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": _SLIDING | {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "use_cache": False},
    "dots1": _SLIDING | {"n_shared_experts": 1},
    "dots3_note_text": {"swa_num_attention_heads": N_HEADS, "swa_num_key_value_heads": N_HEADS}
    | {"swa_head_dim": 2 * D_HEAD, "swa_qk_nope_head_dim": D_HEAD, "swa_v_head_dim": D_HEAD}
    | {"swa_q_lora_rank": 16, "swa_kv_lora_rank": 16},
    "emu3": {"vocabulary_map": {"<image>": VOCAB - 1, "<|extra_200|>": VOCAB - 2}},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [16, 16],
        "rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]},
    },
    "falcon": {"multi_query": False},
    "gemma3n_text": {"intermediate_size": 48},
    "gemma4": {"vision_config": _SMALL_TOWER},
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified_text": _SHARED_KEYS,
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gpt_oss": {"intermediate_size": 64},  # MXFP4 quantises 32 weights at a time
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 2, "L_cycles": 1},
    "inkling_text": _SPARSE,
    "jamba": {"attn_layer_period": 3, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2},
    "mamba2": {"head_dim": 16},
    "mellum": _SLIDING | _SPARSE,
    "minimax_m3_vl_text": _SPARSE,
    "ministral": _SLIDING,
    "mllama_text_model": {"cross_attention_layers": [1]},
    "molmo2": {"adapter_config": {"vision_feature_layer": [3, 1]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [3, 1]}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 1},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1},
    "qwen4_exp_text": _LANES | _NGRAMS,
    "qwen4_moe_text": _LANES | _NGRAMS,
    "qwen4_text": _LANES,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * N_LAYERS, "local_attn_chunk_length": 4},
    "rwkv": {"use_cache": False, "attention_hidden_size": D_MODEL},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
# Their rotary frequencies are shared out between time, height and width.
_THREE_AXES = "qwen2_vl qwen2_5_vl qwen2_5_omni paddleocr_vl glm4v glm_ocr cosmos3_edge hunyuan_vl"
_OVERRIDES |= {
    f"{name}_text": {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]}} for name in _THREE_AXES.split()
}
_DRAFTS = "drafts tokens from another model's embeddings, keys and values, and cannot run on tokens alone"
_IMPOSSIBLE = {"gemma4_assistant": _DRAFTS, "gemma4_unified_assistant": _DRAFTS}


class NotBuiltError(RuntimeError):
    """No tiny model of this type could be built and run."""


def tiny_model(model_type, seed=0, published=False):
    """A random float32 model of a type in `MODEL_TYPES` or a name in `VARIANTS`, known to run and to have gradients.

    With `published`, a text model is inside the multimodal class that its publisher saves, if that is another type's.
    """
    if model_type not in MODEL_TYPES and model_type not in VARIANTS:
        raise ValueError(f"{model_type!r} is neither a causal language model type nor one of {list(VARIANTS)}.")
    if model_type in _IMPOSSIBLE:
        raise NotBuiltError(f"{model_type} {_IMPOSSIBLE[model_type]}.")
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        with _stage(model_type, "making its config"):
            config = tiny_config(model_type)
            if published and model_type in _PUBLISHED_IN:
                whole = tiny_config(_PUBLISHED_IN[model_type])
                config = type(whole)(text_config=config, vision_config=whole.vision_config)
        with _stage(model_type, "building it"):
            with torch.device("meta"):
                size = sum(weight.numel() for weight in _build(config).parameters())
            if size > MAX_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            model = _build(config).eval()
            _randomise(model)
        with _stage(model_type, "running it"):
            _check(model)
    return model


def tiny_config(model_type):
    model_type, changes = VARIANTS.get(model_type, (model_type, {}))
    default = transformers.AutoConfig.for_model(model_type)
    if model_type.startswith("musicgen"):  # Its causal language model is its decoder alone, over audio codes.
        default, changes = default.decoder, {"num_codebooks": 1}
    return type(default)(**copy.deepcopy(_small_settings(default, model_type) | changes))


@contextmanager
def _stage(model_type, doing):
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise NotBuiltError(f"{model_type} failed while {doing}. {type(error).__name__}: {reason}") from error


def _build(config):
    build = transformers.AutoModelForCausalLM.from_config
    if config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        build = transformers.AutoModelForMultimodalLM.from_config
    if config.model_type.startswith("musicgen"):  # The auto class does not know the decoder's config.
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type.removesuffix("_decoder")]
        build = getattr(transformers, name)._from_config
    return build(
        copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def _small_settings(default, model_type):
    """Only the settings that differ from the default, so that the config derives the others afresh."""
    fields = {field.name: vars(default).get(field.name, field.default) for field in dataclasses.fields(default)}
    settings = {}
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _small_settings(value, value.model_type)
            if default.sub_configs.get(name) is transformers.AutoConfig:
                settings[name]["model_type"] = value.model_type
        elif name in _SMALL and (value is not None or name in _SET_IF_NONE):
            settings[name] = _SMALL[name]
        elif name.endswith("_token_id") and value is not None:
            settings[name] = 1
    if "vocab_size" in fields:
        # Some families need a padding id. It is the end-of-text token's, so that no other embedding is special.
        settings |= {"bos_token_id": 0, "eos_token_id": 1}
    if "kv_lora_rank" in fields:  # Latent attention has no grouped heads, and derives its head size.
        settings["num_key_value_heads"] = N_HEADS
    settings |= _few_layers(fields)
    if "use_sliding_window" in fields and "layer_types" in fields:
        settings |= _SLIDING
    for name, value in _OVERRIDES.get(model_type, {}).items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    return settings


def _few_layers(fields):
    """Cuts every list that has one entry per layer, keeping the first layer of each kind."""
    depth = next((fields[name] for name in _DEPTHS.split() if fields.get(name)), 0)
    lists = {name: x for name, x in fields.items() if isinstance(x, list | tuple) and len(x) == depth >= N_LAYERS}
    kinds = [tuple(x[layer] for x in lists.values() if isinstance(x[0], str)) for layer in range(depth)]
    kept = sorted(sorted(range(depth), key=lambda layer: kinds[layer] in kinds[:layer])[:N_LAYERS])
    return {name: [x[layer] for layer in kept] for name, x in lists.items()}


@torch.no_grad()
def _randomise(model):
    """Gains are near their initial 1, and matrices keep activations of order 1."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point():
                continue
            noise = torch.randn(weight.shape)
            if isinstance(module, torch.nn.Embedding):
                weight.copy_(0.5 * noise)
            elif (weight == 1).all():
                weight.add_(0.2 * noise)
            elif weight.ndim < 2 or "bias" in name:
                weight.copy_(0.2 * noise)
            else:
                fan_in = weight.shape[0 if isinstance(module, Conv1D) else -1]
                weight.copy_(noise / fan_in**0.5)
        for name, buffer in module.named_buffers(recurse=False):
            if name in ("e_score_correction_bias", "expert_bias"):
                buffer.copy_(0.05 * torch.randn(buffer.shape))
            elif name == "layer_scalar":
                buffer.uniform_(0.4, 1.3)


@torch.enable_grad()
def _check(model):
    logits = model(input_ids=torch.randint(2, VOCAB, (1, 12))).logits
    if not logits.isfinite().all():
        raise ValueError("its logits are not finite")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(logits.square().mean(), weights, allow_unused=True)
    if not all(gradient.isfinite().all() for gradient in gradients if gradient is not None):
        raise ValueError("its gradients are not finite")

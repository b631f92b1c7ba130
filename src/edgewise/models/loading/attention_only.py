"""The attention-only transformer that `train` makes, as an ordinary Hugging Face model.

    x = W_E[token] + W_P[position];  in each layer, x += Σₕ Aʰ norm(x) W_Vʰ W_Oʰ;  logits = norm(x) W_U

It is TransformerLens's `attn_only` model: every projection has a bias, and weights start at N(0, 0.8²/d_model).
"""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.modeling_outputs import CausalLMOutput

from edgewise.errors import EdgewiseError

BOS, PAD = 0, 1
SPECIAL = ("^", "_")
"""The texts of BOS and PAD. The language's own symbols follow them."""


class AttentionOnlyConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = "attention_only"

    vocab_size: int = 6
    max_position_embeddings: int = 64
    num_hidden_layers: int = 2
    num_attention_heads: int = 3
    head_dim: int = 32
    hidden_size: int = 96
    norm: bool = True
    language: dict[str, Any] | None = None
    """What it was trained on."""


def _norm(config: AttentionOnlyConfig) -> nn.Module:
    return nn.LayerNorm(config.hidden_size) if config.norm else nn.Identity()


class Attention(nn.Module):
    """From q, k and v side by side to the heads side by side. It has no weights."""

    def __init__(self, config: AttentionOnlyConfig) -> None:
        super().__init__()
        self.config = config

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """The patterns [row, head, query, key], and the heads [row, position, head, d_head]."""
        q, k, v = qkv.unflatten(-1, (3, -1, self.config.head_dim)).permute(2, 0, 3, 1, 4)
        if self.config._attn_implementation not in (None, "eager"):
            return AttentionInterface()[self.config._attn_implementation](self, q, k, v, None)[::-1]
        scores = q @ k.mT * self.config.head_dim**-0.5
        patterns = (scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)).softmax(-1)
        return patterns, (patterns @ v).transpose(1, 2)

    def forward(self, qkv: Tensor) -> Tensor:
        return self.attend(qkv)[1].flatten(2)


class Layer(nn.Module):
    def __init__(self, config: AttentionOnlyConfig) -> None:
        super().__init__()
        self.shape = (3, config.num_attention_heads, config.head_dim)
        self.scaling = config.head_dim**-0.5
        self.norm = _norm(config)
        self.qkv = nn.Linear(config.hidden_size, 3 * config.num_attention_heads * config.head_dim)
        self.attention = Attention(config)
        self.out = nn.Linear(config.num_attention_heads * config.head_dim, config.hidden_size)

    def attend(self, stream: Tensor) -> tuple[Tensor, Tensor]:
        return self.attention.attend(self.qkv(self.norm(stream)))

    def forward(self, stream: Tensor) -> Tensor:
        return stream + self.out(self.attention(self.qkv(self.norm(stream))))


class AttentionOnly(PreTrainedModel):  # type: ignore[misc]
    config_class = AttentionOnlyConfig

    def __init__(self, config: AttentionOnlyConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.final_norm = _norm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.8 / self.config.hidden_size**0.5)
        if isinstance(module, nn.LayerNorm):
            nn.init.ones_(module.weight)
        if isinstance(module, nn.Linear | nn.LayerNorm):
            nn.init.zeros_(module.bias)

    def embed(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        return (
            self.embedding(tokens) + self.positions.weight[slice(tokens.shape[-1]) if positions is None else positions]
        )

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def finish(self, stream: Tensor, start: int = 0) -> Tensor:
        """The logits, from the stream that layer `start` reads."""
        for layer in self.layers[start:]:
            stream = layer(stream)
        return self.lm_head(self.final_norm(stream))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        use_cache: bool = False,
        output_hidden_states: bool = False,
        position_ids: Tensor | None = None,
    ) -> Any:
        """`use_cache` is ignored. As in transformers' own models, the last hidden state is normed."""
        if attention_mask is not None and (attention_mask.int().diff() > 0).any():
            raise EdgewiseError("This model takes padding on the right only.")
        streams = [self.embed(input_ids, position_ids)]
        for layer in self.layers:
            streams.append(layer(streams[-1]))
        streams[-1] = self.final_norm(streams[-1])
        states = tuple(streams) if output_hidden_states else None
        return CausalLMOutput(logits=self.lm_head(streams[-1]), hidden_states=states)


def symbol_tokenizer(symbols: Sequence[str]) -> Any:
    """One token for each character. White space is ignored; any other character gets a token with no embedding."""
    unknown = "<unknown>"
    inner = Tokenizer(models.WordLevel({text: i for i, text in enumerate([*SPECIAL, *symbols, unknown])}, unknown))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S"), "removed", invert=True)
    inner.post_processor = processors.TemplateProcessing(f"{SPECIAL[BOS]} $A", special_tokens=[(SPECIAL[BOS], BOS)])
    inner.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=SPECIAL[BOS], pad_token=SPECIAL[PAD], unk_token=unknown
    )


AutoConfig.register(AttentionOnlyConfig.model_type, AttentionOnlyConfig)
AutoModelForCausalLM.register(AttentionOnlyConfig, AttentionOnly)

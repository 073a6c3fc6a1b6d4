"""Builds a transformers model on the meta device, and replaces each of its layers with one from the file."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from ...nn import TernaryEmbedding, TernaryLinear
from ._config import read_config
from ._fused_layers import RMSNorm, SwiGLU
from ._rotation import EMBEDDING, HEAD, NO_ROTATION, Rotation
from ._weights import Weights, tied_head

_ROPE_FACTORS = "rope_freqs.weight"


def build_model(weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
    config = read_config(weights.metadata, weights.stored)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    _Filler(weights, model.config, dtype).fill(model)
    model.save_pretrained = model.model.save_pretrained = _refuse_saving
    return model.eval().requires_grad_(False)


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "a model from from_gguf has layers that from_pretrained would replace with random ones. Keep the GGUF file, "
        "and store any changes with torch.save(model.state_dict(), path)"
    )


class _Filler:
    """Its methods take a GGUF name without its suffix, and the meta layer whose shape the tensor must have."""

    def __init__(self, weights: Weights, config: Any, dtype: torch.dtype) -> None:
        self.weights, self.config, self.dtype = weights, config, dtype
        self.unused = set(weights.stored)

    def fill(self, model: Any) -> None:
        body = model.model
        body.embed_tokens = self.embedding(body.embed_tokens)
        for index, layer in enumerate(body.layers):
            self.fill_attention(f"blk.{index}.", layer)
            self.fill_mlp(f"blk.{index}.", layer)
        body.norm = self.norm("output_norm", body.norm)  # never rotates, since callers see its result
        body.rotary_emb = self.rotary_embedding(type(body.rotary_emb))
        if HEAD in self.weights.stored:
            model.lm_head = self.linear("output", model.lm_head)
        elif isinstance(body.embed_tokens, TernaryEmbedding):
            model.lm_head = tied_head(body.embed_tokens)
        else:
            model.lm_head.weight = body.embed_tokens.weight
        if self.unused:
            raise ValueError(f"tensor {min(self.unused)} has no place in this {self.config.model_type} model")

    def fill_attention(self, prefix: str, layer: Any) -> None:
        attention = layer.self_attn
        shared = self.shared_rotation(prefix + "attn_q", prefix + "attn_k", prefix + "attn_v")
        layer.input_layernorm = self.norm(prefix + "attn_norm", layer.input_layernorm, shared)
        attention.q_proj = self.linear(prefix + "attn_q", attention.q_proj, shared)
        attention.k_proj = self.linear(prefix + "attn_k", attention.k_proj, shared)
        attention.v_proj = self.linear(prefix + "attn_v", attention.v_proj, shared)
        attention.o_proj = self.linear(prefix + "attn_output", attention.o_proj)
        if self.config.model_type == "qwen3":
            attention.q_norm = self.norm(prefix + "attn_q_norm", attention.q_norm)
            attention.k_norm = self.norm(prefix + "attn_k_norm", attention.k_norm)
        else:
            _separate_rotary_pairs(attention.q_proj, self.config.head_dim)
            _separate_rotary_pairs(attention.k_proj, self.config.head_dim)

    def fill_mlp(self, prefix: str, layer: Any) -> None:
        outer = self.shared_rotation(prefix + "ffn_gate", prefix + "ffn_up")
        inner = self.shared_rotation(prefix + "ffn_down")
        layer.post_attention_layernorm = self.norm(prefix + "ffn_norm", layer.post_attention_layernorm, outer)
        projections = [
            self.linear(prefix + "ffn_gate", layer.mlp.gate_proj, outer),
            self.linear(prefix + "ffn_up", layer.mlp.up_proj, outer),
            self.linear(prefix + "ffn_down", layer.mlp.down_proj, inner),
        ]
        layer.mlp = SwiGLU(projections, self.config.intermediate_size, inner, self.weights.device)

    def shared_rotation(self, *stems: str) -> Rotation:
        """What the producer of these layers' input can apply for them all. Equal widths have equal rotations."""
        rotations = [self.weights.input_rotation(self.present(stem + ".weight")) for stem in stems]
        return rotations[0] if all(rotation.block for rotation in rotations) else NO_ROTATION

    def present(self, name: str) -> str:
        if name not in self.weights.stored:
            raise ValueError(f"tensor {name} is missing")
        return name

    def claim(self, name: str, shape: tuple[int, ...]) -> str:
        actual = self.weights.stored[self.present(name)].shape
        if actual != shape:
            raise ValueError(f"tensor {name} must have shape {list(shape)}, by the file's keys, got {list(actual)}")
        self.unused.remove(name)
        return name

    def parameter(self, name: str, shape: tuple[int, ...]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.weights.dense(self.claim(name, shape), self.dtype))

    def embedding(self, meta: torch.nn.Embedding) -> torch.nn.Module:
        if self.weights.stored[EMBEDDING].is_ternary:
            self.claim(EMBEDDING, meta.weight.shape)
            return self.weights.embedding(self.dtype)
        meta.weight = self.parameter(EMBEDDING, meta.weight.shape)
        return meta

    def linear(self, stem: str, meta: torch.nn.Linear, applied: Rotation = NO_ROTATION) -> torch.nn.Module:
        """`applied` is the rotation that the input arrives with."""
        name = self.present(stem + ".weight")
        layer: torch.nn.Module = meta
        if self.weights.stored[name].is_ternary:
            self.claim(name, meta.weight.shape)
            layer = self.weights.linear(name, NO_ROTATION if applied.block else self.weights.input_rotation(name))
        else:
            layer.weight = self.parameter(name, meta.weight.shape)
        if stem + ".bias" in self.weights.stored:
            layer.bias = self.parameter(stem + ".bias", (meta.out_features,))
        return layer

    def norm(self, stem: str, meta: Any, rotation: Rotation = NO_ROTATION) -> RMSNorm:
        return RMSNorm(self.parameter(stem + ".weight", meta.weight.shape), self.config.rms_norm_eps, rotation)

    def rotary_embedding(self, kind: type) -> torch.nn.Module:
        rotary = kind(self.config).to(self.weights.device)
        if _ROPE_FACTORS in self.weights.stored:  # Llama 3's scaling, as a divisor for each frequency
            rotary.inv_freq /= self.weights.dense(self.claim(_ROPE_FACTORS, rotary.inv_freq.shape), torch.float32)
        return rotary


def _separate_rotary_pairs(layer: Any, head_dim: int) -> None:
    """In a llama file the two rows that turn together are neighbours; transformers has them half a head apart."""

    def separate(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    if isinstance(layer, TernaryLinear):
        layer.packed = separate(layer.packed)
    for parameter in layer.parameters():
        parameter.data = separate(parameter.data)

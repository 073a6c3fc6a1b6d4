"""Builds a transformers model on the meta device, and replaces each of its layers with one from the file."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ...nn import TernaryEmbedding, TernaryLinear
from ._architecture import Architecture
from ._loader import AttentionParts, DeltaParts, Loader


def build_model(loader: Loader) -> PreTrainedModel:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(_config(loader.architecture), dtype=loader.dtype)
    body = model.model
    body.embed_tokens = loader.embedding()
    for index, layer in enumerate(body.layers):
        if loader.architecture.recurrent[index]:
            layer.input_layernorm = _fill_delta(layer.linear_attn, loader.delta(index), loader.dtype)
        else:
            layer.input_layernorm = _fill_attention(layer.self_attn, loader.attention(index))
        layer.post_attention_layernorm, layer.mlp = loader.mlp(index)
    body.norm = loader.final_norm()
    body.rotary_emb = type(body.rotary_emb)(model.config).to(loader.weights.device)
    body.rotary_emb.inv_freq /= loader.frequency_divisors()
    model.lm_head = loader.head(body.embed_tokens)
    loader.refuse_unused()
    model.save_pretrained = body.save_pretrained = _refuse_saving
    model.register_load_state_dict_pre_hook(_make_room_for_dense_weights)
    return model.eval().requires_grad_(False)


def _config(sizes: Architecture) -> PreTrainedConfig:
    options: dict[str, Any] = {"rope_parameters": sizes.rope}
    if sizes.name == "qwen35":
        share = sizes.rotary_dim / sizes.head_dim
        if int(share * sizes.head_dim) < sizes.rotary_dim:  # transformers rounds down
            share = math.nextafter(share, 1)
        options = {
            "rope_parameters": sizes.rope | {"partial_rotary_factor": share},
            "layer_types": ["linear_attention" if flag else "full_attention" for flag in sizes.recurrent],
            "linear_conv_kernel_dim": sizes.delta.taps,
            "linear_key_head_dim": sizes.delta.head_dim,
            "linear_value_head_dim": sizes.delta.head_dim,
            "linear_num_key_heads": sizes.delta.key_heads,
            "linear_num_value_heads": sizes.delta.value_heads,
        }
    return AutoConfig.for_model(
        "qwen3_5_text" if sizes.name == "qwen35" else sizes.name,
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=sizes.mlp_width,
        num_hidden_layers=len(sizes.recurrent),
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.key_heads,
        head_dim=sizes.head_dim,
        max_position_embeddings=sizes.context,
        rms_norm_eps=sizes.eps,
        bos_token_id=sizes.bos,
        eos_token_id=sizes.stop_tokens or None,
        tie_word_embeddings=False,  # transformers can tie only a parameter named weight; the loader shares the bytes
        **options,
    )


def _fill_attention(attention: Any, parts: AttentionParts) -> Module:
    attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj = parts.q, parts.k, parts.v, parts.out
    if parts.q_norm is not None:
        attention.q_norm, attention.k_norm = parts.q_norm, parts.k_norm
    return parts.norm


def _fill_delta(mixer: Any, parts: DeltaParts, dtype: torch.dtype) -> Module:
    mixer.in_proj_qkv, mixer.in_proj_z, mixer.out_proj = parts.qkv, parts.gate, parts.out
    mixer.in_proj_a, mixer.in_proj_b = parts.alpha, parts.beta
    mixer.conv1d.weight = Parameter(parts.convolution[:, None].to(dtype))
    mixer.A_log, mixer.dt_bias = Parameter(parts.rates.neg().log()), Parameter(parts.shifts)
    mixer.norm.weight = parts.out_norm.weight
    return parts.norm


def _refuse_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "a model from from_gguf has layers that from_pretrained would replace with random ones. Keep the GGUF file, "
        "and store any changes with torch.save(model.state_dict(), path)"
    )


def _make_room_for_dense_weights(model: Any, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    """The state dicts of 0.1.0 hold TQ1_0 and TQ2_0 tensors dense, and may have changed them since."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, TernaryLinear | TernaryEmbedding) and f"{prefix}{name}.weight" in state:
            options: dict[str, Any] = {"device": layer.packed.device, "dtype": model.dtype}
            dense: Module
            if isinstance(layer, TernaryLinear):
                dense = torch.nn.Linear(layer.in_features, layer.out_features, layer.bias is not None, **options)
            else:
                dense = torch.nn.Embedding(layer.num_embeddings, layer.embedding_dim, **options)
            model.set_submodule(name, dense.requires_grad_(False))

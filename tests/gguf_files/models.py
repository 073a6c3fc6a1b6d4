"""Small transformers models with random weights, each with the GGUF keys and tensors that mean the same."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .reference import random_signs, random_ternary, rotation_matrix
from .writer import F32, PQ2_0, rotation_keys, stored

VOCABULARY, WIDTH, MLP_WIDTH, HEADS, KEY_HEADS, HEAD_DIM, LAYERS, CONTEXT, BLOCK = 300, 128, 384, 4, 2, 64, 2, 64, 64
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}
# llama.cpp turns rows 2i and 2i + 1 of a head together; transformers, rows i and i + HEAD_DIM / 2.
LLAMA_ROWS = [
    head * HEAD_DIM + i + half for head in range(HEADS) for i in range(HEAD_DIM // 2) for half in (0, HEAD_DIM // 2)
]


def gguf_name(name):
    for theirs, ours in GGUF_NAMES.items():
        name = name.replace(theirs, ours)
    return name


def model_keys(architecture):
    keys = {
        "block_count": LAYERS,
        "context_length": CONTEXT,
        "embedding_length": WIDTH,
        "feed_forward_length": MLP_WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KEY_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 2**-10,
        "rope.freq_base": 500.0,
    }
    return {"general.architecture": architecture} | {f"{architecture}.{key}": value for key, value in keys.items()}


def small_model(architecture, tied=False, rotated=lambda name: False, dense=lambda name: False, rope=(), **options):
    """`rotated` and `dense` choose matrices by their GGUF names. Returns the model, the keys and the tensors."""
    config = AutoConfig.for_model(
        architecture,
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        head_dim=HEAD_DIM,
        max_position_embeddings=CONTEXT,
        rms_norm_eps=2**-10,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0} | dict(rope),
        tie_word_embeddings=tied,
        eos_token_id=None,
        **options,
    )
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    signs = {width: random_signs(width) for width in (WIDTH, MLP_WIDTH, HEADS * HEAD_DIM)}
    tensors, names = {}, []
    for name, parameter in model.named_parameters():
        name = gguf_name(name)
        if parameter.dim() == 1:
            type_id, data = F32, parameter.copy_(0.3 * torch.randn(len(parameter)) + ("norm" in name))
        else:
            packed, values = random_ternary(*parameter.shape)
            type_id, data = (F32, values.float()) if dense(name) else (PQ2_0, packed)
            if rotated(name):
                names.append(name)
                values = values @ rotation_matrix(BLOCK, signs[values.shape[1]])
            parameter.copy_(values)
        if architecture == "llama" and ("attn_q." in name or "attn_k." in name):
            data = data[LLAMA_ROWS[: len(data)]]
        tensors[name] = stored(type_id, parameter.shape, data)

    keys = model_keys(architecture)
    if names:
        inverse = [name for name in names if name == "token_embd.weight"]
        others = {"inverse_weight_names": inverse} | ({"version": 2, "tied_output": True} if tied and inverse else {})
        keys |= rotation_keys(BLOCK, names[len(inverse) :], list(signs.values()), **others)
    return model, keys, tensors

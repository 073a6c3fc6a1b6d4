"""Small qwen35 models with random weights: transformers' model, and a file for it that the gguf package writes."""

from dataclasses import dataclass

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gguf_files.models import BLOCK, HEAD_DIM, HEADS, KEY_HEADS, VOCABULARY, WIDTH, gguf_name, model_keys
from tests.gguf_files.reference import random_signs, random_ternary, rotation_matrix
from tests.gguf_files.writer import PQ2_0, rotation_keys

MLP_WIDTH, ROTARY_DIM, CONTEXT, DELTA_DIM, TAPS = 256, 16, 1024, 64, 4
DELTA_NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
}
MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def write(path, keys, tensors, **options):
    """uint8 tensors are PQ2_0. Returns the first file."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8:  # the package does not know this type, and leaves the shape of int8 alone
            shape = (len(tensor), tensor.shape[1] // 34 * 128)
            writer.add_tensor(name, tensor.contiguous().view(torch.int8).numpy(), shape, PQ2_0)
        else:
            writer.add_tensor(name, tensor.float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


@dataclass
class Hybrid:
    model: torch.nn.Module  # in float64
    keys: dict
    tensors: dict

    def write(self, path, **options):
        return write(path, self.keys, self.tensors, **options)

    def logits(self, ids):
        return self.model(torch.as_tensor(ids)[None], use_cache=False).logits[0]

    def merged(self):
        tensors, listed = dict(self.tensors), list(self.keys.get("prism.hadamard.weight_names", []))
        for name in self.tensors:
            for whole, (first, second) in MERGED.items():
                if f".{first}." in name:
                    parts = [name, name.replace(first, second)]
                    tensors[name.replace(first, whole)] = torch.cat([tensors.pop(part) for part in parts])
                    listed = [
                        other.replace(first, whole) if other == name else other for other in listed if other != parts[1]
                    ]
        return Hybrid(self.model, self.keys | ({"prism.hadamard.weight_names": listed} if listed else {}), tensors)


def hybrid(
    recurrent=(1, 1, 0, 1), delta_heads=(2, 6), tied=False, packed=True, rotated=False, grouped=False, tiny=None
):
    """`tiny` says whether alpha and beta are packed, if that differs from the other matrices."""
    key_heads, value_heads = delta_heads
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=len(recurrent),
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        head_dim=HEAD_DIM,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": ROTARY_DIM / HEAD_DIM},
        layer_types=["linear_attention" if flag else "full_attention" for flag in recurrent],
        linear_key_head_dim=DELTA_DIM,
        linear_value_head_dim=DELTA_DIM,
        linear_num_key_heads=key_heads,
        linear_num_value_heads=value_heads,
        tie_word_embeddings=tied,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float64).eval().requires_grad_(False)
    signs = {width: random_signs(width) for width in (WIDTH, MLP_WIDTH, HEADS * HEAD_DIM, value_heads * DELTA_DIM)}

    def tiled(grouped_heads):
        """The file's head n is the (n // key_heads)'th of key head n % key_heads."""
        return grouped_heads.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    tensors, listed, keys_end = {}, [], 2 * key_heads * DELTA_DIM
    for name, parameter in model.named_parameters():
        for theirs, ours in DELTA_NAMES.items():
            name = name.replace(theirs, ours)
        name = gguf_name(name).replace("ffn_norm", "post_attention_norm")
        kind = name.removesuffix(".weight").split(".", 2)[-1]
        if parameter.dim() == 2:
            is_tiny = kind in ("ssm_alpha", "ssm_beta")
            data, values = random_ternary(*parameter.shape)
            data = data if (tiny if is_tiny and tiny is not None else packed) else values
            if rotated and not is_tiny:
                listed.append(name)
                values = values @ rotation_matrix(BLOCK, signs[values.shape[1]])
            if kind == "ssm_out" and not (rotated and grouped):
                values = values[:, tiled(torch.arange(values.shape[1])).argsort()]
            parameter.copy_(values)
        else:
            data = parameter.copy_(0.3 * torch.randn(parameter.shape) + (kind == "ssm_norm"))
            data = data[:, 0] if kind == "ssm_conv1d" else data
            if kind == "ssm_a":  # some heads remember for hundreds of tokens
                data = -parameter.copy_(torch.linspace(-6, 1, value_heads)).exp()
            data = data + 1 if "norm" in kind and kind != "ssm_norm" else data
        if kind in ("attn_qkv", "ssm_conv1d"):
            data = torch.cat([data[:keys_end], tiled(data[keys_end:])])
        elif kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"):
            data = tiled(data)
        tensors[name] = data

    sizes = {
        "block_count": len(recurrent),
        "context_length": CONTEXT,
        "feed_forward_length": MLP_WIDTH,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": ROTARY_DIM,
        "rope.dimension_sections": [3, 3, 2, 0],
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_DIM,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * DELTA_DIM,
    }
    if recurrent == (1, 1, 0, 1):
        sizes["full_attention_interval"] = 3
    else:
        sizes["attention.recurrent_layers"] = list(map(bool, recurrent))
    keys = model_keys("qwen35") | {f"qwen35.{key}": value for key, value in sizes.items()}
    if rotated:
        others = {"inverse_weight_names": listed[:1], "gdn_v_grouped": grouped}
        keys |= rotation_keys(
            BLOCK, listed[1:], list(signs.values()), **others, **{"version": 2, "tied_output": True} if tied else {}
        )
    return Hybrid(model, keys, tensors)

"""Files that must be refused, each with a pattern for its error."""

import struct

from .models import small_model
from .writer import ARRAY, F32, INT32, PQ2_0, Q2_0, STRING, Stored, file_bytes, rotation_keys

EMBEDDING = "token_embd.weight"
MATRIX = Stored(PQ2_0, (32, 128), bytes(32 * 34))
VECTOR = Stored(F32, (128,), bytes(512))
SIGNS = [[1, -1] * 64]
LARGE = 1 << 30  # some files are extended to this size, with a hole, so that they could hold their counts


def array(item_type, count):
    return struct.pack("<IIQ", ARRAY, item_type, count)


def one_tensor(tensor):
    return file_bytes({}, {"w": tensor})


def rotated(tensors=(), block=128, names=("w",), signs=SIGNS, **keys):
    return file_bytes(rotation_keys(block, list(names), signs, **keys), {"w": MATRIX} | dict(tensors))


def broken_containers():
    intact = one_tensor(MATRIX)
    return {
        "empty": (b"", "truncated"),
        "text": (b"Entry not found", "magic bytes GGUF, got b'Entry not found'"),
        "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a", "got a Git LFS pointer"),
        "web page": (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "got an HTML"),
        "server's error": (b'{"error": "gated"}', "got JSON"),
        "safetensors": (struct.pack("<Q", 60) + b'{"w":{"dtype":"F32"', "got a safetensors file"),
        "format 1": (b"GGUF\1" + intact[5:], "version 1"),
        "big-endian": (b"GGUF\0\0\0\3" + intact[8:], "little-endian"),
        "cut in the header": (intact[:60], "truncated"),
        "cut in the data": (intact[:-1], "truncated: tensor w"),
        "cut in a string": (file_bytes({"k": ["abc", "d" * 99]}, {})[:100], "key k: .*truncated"),
        "tensor count": (b"GGUF" + struct.pack("<IQQ", 3, 2**62, 0), f"cannot hold {2**62} tensors"),
        "key count": (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**64 - 1), f"cannot hold {2**64 - 1} keys"),
        "name length": (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63) + bytes(32), "cannot hold .* of a name"),
        "string length": (file_bytes({"k": struct.pack("<IQ", STRING, 2**64 - 1)}, {}), "key k: .*truncated"),
        "number count": (file_bytes({"k": array(INT32, 2**62)}, {}), f"key k: .*cannot hold {2**62}"),
        "string count": (file_bytes({"k": array(STRING, 2**40)}, {}), f"key k: .*cannot hold {2**40}"),
        "nesting": (file_bytes({"k": array(ARRAY, 1) + struct.pack("<IQ", ARRAY, 1) * 9999}, {}), "key k: .*nested"),
        "value type": (file_bytes({"k": struct.pack("<I", 77)}, {}), "key k: .*77"),
        "item type": (file_bytes({"k": array(77, 1)}, {}), "key k: .*77"),
        "large tensor count": (b"GGUF" + struct.pack("<IQQ", 3, 10**7, 0), "at most 16384 tensors"),
        "large key count": (b"GGUF" + struct.pack("<IQQ", 3, 0, 10**7), "at most 16384 keys"),
        "large string count": (file_bytes({"k": array(STRING, 10**8)}, {}), "key k: .*at most 4194304"),
        "large string": (file_bytes({"k": struct.pack("<IQ", STRING, 10**9)}, {}), "key k: .*at most 268435456"),
        "arrays together": (
            file_bytes(dict.fromkeys("jk", array(0, 3 << 20) + bytes(3 << 20)), {}),
            "key k: .*at most 4194304 array items in all",
        ),
        "key twice": (file_bytes({"k1": 1, "k2": 2}, {}).replace(b"k2", b"k1"), "key k1 appears twice"),
        "tensor twice": (file_bytes({}, {"w1": MATRIX, "w2": MATRIX}).replace(b"w2", b"w1"), "w1 appears twice"),
        "control character": (file_bytes({"\x1b[2J": 1}, {}), r"printable UTF-8, got '\\x1b"),
        "not UTF-8": (intact.replace(b"w", b"\xff"), "name at byte 24 must be printable UTF-8"),
        "alignment": (file_bytes({"general.alignment": struct.pack("<II", 4, 1)}, {}), "general.alignment .*got 1"),
        "split": (file_bytes({"split.count": 2}, {}), "split.count .*got 2"),
        "unknown type": (one_tensor(MATRIX._replace(type_id=144)), "tensor w has the unknown type 144"),
        "undecodable type": (one_tensor(Stored(15, (1, 256), bytes(292))), "tensor w has type Q8_K"),
        "rank": (one_tensor(VECTOR._replace(shape=(1,) * 5)), "tensor w .*4 dimensions, got 5"),
        "size that wraps": (one_tensor(VECTOR._replace(shape=(2**32, 2**32))), "truncated: tensor w"),
        "no rows": (one_tensor(VECTOR._replace(shape=(0, 2**63))), r"tensor w .*got shape \[0, "),
        "part of a block": (one_tensor(MATRIX._replace(shape=(2, 64))), r"tensor w .*of 128, got shape \[2, 64\]"),
        "ternary stack": (one_tensor(MATRIX._replace(shape=(2, 16, 128))), "tensor w must be a matrix"),
        "odd offset": (one_tensor(MATRIX._replace(offset=2)), "tensor w .*multiple of 32, got offset 2"),
        "far offset": (one_tensor(MATRIX._replace(offset=2**64 - 32)), "truncated: tensor w"),
        "overlap": (file_bytes({}, {"w": MATRIX, "v": MATRIX._replace(offset=32)}), "tensor w needs 1088 bytes"),
        "cut to the older size": (
            file_bytes({}, dict.fromkeys("vw", Stored(Q2_0, (32, 128), bytes(1152))))[:-64],
            "truncated: tensor w",
        ),
    }


def broken_rotations():
    tied = {"version": 2, "tied_output": True}
    inverse = {"inverse_weight_names": [EMBEDDING]}
    required = ["version", "block_size", "transform", "axis", "sign_mode", "weight_names", "sign_widths", "sign_values"]
    return {f"no {key}": (rotated(**{key: None}), f"prism.hadamard.{key} is missing") for key in required} | {
        "version 3": (rotated(version=3), "version must be 1 or 2, got 3"),
        "version true": (rotated(version=True), "version must be 1 or 2, got True"),
        "version 2 untied": (rotated(version=2), "version must be 1 when .*tied_output is False, got 2"),
        "version 1 tied": (rotated(tied_output=True), "version must be 2 when .*tied_output is True, got 1"),
        "block 96": (rotated(block=96), "block_size must be .*got 96"),
        "block 16": (rotated(block=16), "block_size must be .*got 16"),
        "transform": (rotated(transform="dct"), "transform must be .*got 'dct'"),
        "axis": (rotated(axis="output"), "axis must be .*got 'output'"),
        "sign mode": (rotated(sign_mode="seeded"), "sign_mode must be .*got 'seeded'"),
        "gdn": (rotated(gdn_v_grouped="yes"), "gdn_v_grouped must be .*got 'yes'"),
        "unknown key": (rotated(permutation=[1, 0]), "prism.hadamard.permutation is not supported"),
        "no names": (rotated(names=[]), "weight_names must list a tensor"),
        "numbers as names": (rotated(names=[1]), "weight_names must be an array of str"),
        "absent": (rotated(names=["w", "v"]), "weight_names lists tensor 'v', which the file lacks"),
        "listed twice": (rotated(names=["w", "w"]), "weight_names lists tensor w twice"),
        "listed vector": (rotated({"w": VECTOR}), r"must list matrices, but tensor w has shape \[128\]"),
        "forward embedding": (rotated({EMBEDDING: MATRIX}, names=[EMBEDDING]), "belongs in .*inverse_weight_names"),
        "other inverse": (rotated(inverse_weight_names=["w"]), r"inverse_weight_names must be .*got \['w'\]"),
        "absent inverse": (rotated(**inverse), f"inverse_weight_names lists tensor '{EMBEDDING}', which"),
        "width without signs": (rotated(signs=[[1] * 256]), "sign_widths lacks 128, the width of tensor w"),
        "indivisible width": (rotated(block=256, signs=None), "tensor w: .*block 256.*got 128"),
        "too wide": (rotated({"w": Stored(PQ2_0, (1, 2**16), bytes(512 * 34))}), "tensor w: .*32768, got 65536"),
        "signs twice": (rotated(signs=SIGNS * 2), r"sign_widths must be distinct.*got \[128, 128\]"),
        "negative width": (rotated(sign_widths=[256, -128]), "sign_widths must be distinct"),
        "few signs": (rotated(sign_values=[1] * 127), "sign_values must have 128 items.*got 127"),
        "zero sign": (rotated(signs=[[1] * 127 + [0]]), "sign_values must hold only .*got 0"),
        "sign that wraps": (rotated(signs=[[257] * 128]), "sign_values must hold only .*got 257"),
        "tied to nothing": (rotated({EMBEDDING: MATRIX}, **tied), "tied_output must be true exactly when"),
        "tied with a head": (
            rotated({EMBEDDING: MATRIX, "output.weight": MATRIX}, **tied, **inverse),
            "tied_output must be true exactly when",
        ),
        "untied without a head": (rotated({EMBEDDING: MATRIX}, **inverse), "tied_output must be true exactly when"),
    }


def broken_models():
    _, keys, tensors = small_model("llama")

    def with_key(key, value):
        return file_bytes(keys | {key: value}, tensors)

    def without(name):
        return file_bytes(keys, {other: tensor for other, tensor in tensors.items() if other != name})

    cases = {
        "architecture": (with_key("general.architecture", "gemma3"), "'llama' or 'qwen3' or 'qwen35', got 'gemma3'"),
        "experts": (with_key("llama.expert_count", 8), "llama.expert_count must be 0, got 8"),
        "no width": (with_key("llama.embedding_length", None), "llama.embedding_length is missing"),
        "layers": (with_key("llama.block_count", 2**31 - 1), "llama.block_count must be .*got 2147483647"),
        "heads": (with_key("llama.attention.head_count", 0), "head_count must be .*got 0"),
        "key heads": (with_key("llama.attention.head_count_kv", 3), "head_count_kv must divide the 4 heads, got 3"),
        "uneven heads": (with_key("llama.attention.head_count", 6), "head_count must divide the width 128, got 6"),
        "odd head": (with_key("llama.attention.key_length", 63), "key_length must be even and positive, got 63"),
        "partial rope": (with_key("llama.rope.dimension_count", 32), "dimension_count must be 64, got 32"),
        "rope type": (with_key("llama.rope.scaling.type", "longrope"), "scaling.type must be .*got 'longrope'"),
        "rope key": (with_key("llama.rope.scaling.attn_factor", 2.0), "scaling.attn_factor is not supported"),
        "epsilon": (with_key("llama.attention.layer_norm_rms_epsilon", float("nan")), "epsilon must be .*got nan"),
        "rope base": (with_key("llama.rope.freq_base", 1.0), "freq_base must be a finite number above 1, got 1.0"),
        "eos": (with_key("tokenizer.ggml.eos_token_id", 300), "eos_token_id must be .* to 299, got 300"),
        "shape": (with_key("llama.feed_forward_length", 2**20), r"ffn_gate.weight must .*\[1048576, 128\].*\[384, 128"),
        "no embedding": (without(EMBEDDING), f"tensor {EMBEDDING} is missing"),
        "no projection": (without("blk.1.attn_v.weight"), "tensor blk.1.attn_v.weight is missing"),
        "extra tensor": (file_bytes(keys, tensors | {"blk.0.extra": VECTOR}), "tensor blk.0.extra has no place"),
    }
    changes = {"attention.sliding_window": 8, "attention.causal": False, "attention.scale": 0.5, "logit_scale": 0.25}
    changes |= {"final_logit_softcapping": 30.0, "use_parallel_residual": True, "of.a.later.format": 1}
    cases |= {
        key: (with_key(f"llama.{key}", value), f"key llama.{key} .*got {value}") for key, value in changes.items()
    }
    return {f"model {name}": case for name, case in cases.items()}

"""The state dicts and packed weights that a release stores, each with the call that uses it and its result."""

import torch

import tilewright as tw

from .programs import random_signs


def state_dict_case(layer, inputs, **options):
    """The test builds the layer anew, from its class's name and the options."""
    with torch.no_grad():
        return {
            "layer": type(layer).__name__,
            "options": options,
            "state": layer.state_dict(),
            "inputs": inputs,
            "result": layer(*inputs),
        }


def float8_case(recipe):
    options = {"in_features": 8, "out_features": 4, "recipe": recipe, "history_length": 4}
    layer = tw.nn.Float8Linear(**options)
    for size in (8.0, 2.0):  # leaves a history, and scales that a new layer would not choose
        layer(size * torch.randn(3, 8)).sum().backward()
    return state_dict_case(layer, [torch.randn(3, 8)], **options)


def one_bit_weights():
    scales = torch.rand(3, 1).half().view(torch.uint8)
    return torch.cat([scales, torch.randint(256, (3, 16), dtype=torch.uint8)], 1)


def state_dicts():
    cases = {f"float8 {recipe}": float8_case(recipe) for recipe in tw.nn.float8.linear.RECIPES}
    options = {"num_experts": 3, "hidden_size": 8, "intermediate_size": 4, "bias": True}
    routed = [torch.randn(2, 8), torch.tensor([[0, 2], [1, 0]]), torch.rand(2, 2)]
    cases["experts"] = state_dict_case(tw.nn.Experts(**options), routed, **options)
    options = {"num_experts": 2, "hidden_size": 16, "intermediate_size": 16, "recipe": "blockwise"}
    routed = [torch.randn(2, 16), torch.tensor([[0], [1]]), torch.rand(2, 1)]
    cases["experts in FP8"] = state_dict_case(tw.nn.Experts(**options), routed, **options)
    one_bit = tw.nn.TernaryLinear.from_packed(one_bit_weights(), bits=1)
    options = {"in_features": 128, "out_features": 3, "bias": False, "bits": 1}
    cases["ternary linear, one bit"] = state_dict_case(one_bit, [torch.randn(2, 128)], **options)
    options = {"in_channels": 8, "out_channels": 4, "num_types": 3}
    typed = [torch.randn(4, 8), torch.tensor([2, 0, 1, 0])]
    cases["hetero linear"] = state_dict_case(tw.nn.HeteroLinear(**options), typed, **options)
    for name, layout, signs in (("plain", {}, None), ("rotated", {"group": 64, "block": 128}, random_signs(128))):
        linear = tw.nn.TernaryLinear.from_dense(torch.nn.Linear(128, 3), signs=signs, **layout)
        cases[f"ternary linear, {name}"] = state_dict_case(
            linear, [torch.randn(2, 128)], in_features=128, out_features=3, **layout
        )
        embedding = tw.nn.TernaryEmbedding.from_dense(torch.nn.Embedding(3, 128), signs=signs, **layout)
        cases[f"ternary embedding, {name}"] = state_dict_case(
            embedding, [torch.tensor([2, 0])], num_embeddings=3, embedding_dim=128, **layout
        )
    return cases


def packed_case(function, packed, **options):
    return {"function": function.__name__, "packed": packed, "options": options, "result": function(*packed, **options)}


def packed_weights():
    # Several groups and blocks each way, of different sizes, so that a scale in another place changes the result.
    weight = torch.randn(130, 256) * torch.logspace(-2, 2, 130)[:, None] * torch.logspace(-1, 1, 256)
    cases = {}
    for group in (128, 64):
        cases[f"pq2, group {group}"] = packed_case(
            tw.pq2_dequantize, [tw.pq2_quantize(weight[::50], group)], group=group
        )
    cases["one bit"] = packed_case(tw.pq2_dequantize, [one_bit_weights()], bits=1)
    for block, rows in (((1, 128), weight[::50, :130]), ((128, 128), weight[:, :130])):
        cases[f"fp8, block {block}"] = packed_case(tw.fp8_dequantize, tw.fp8_quantize_blockwise(rows, block=block))
    for dim, rows in ((-1, weight[:34, :160]), (-2, weight[:, :34])):
        for swizzle in (False, True):
            packed = tw.mxfp8_quantize(rows, dim=dim, swizzle=swizzle)
            cases[f"mxfp8, dim {dim}, {swizzle=}"] = packed_case(tw.mxfp8_dequantize, packed, dim=dim, swizzle=swizzle)
    return cases

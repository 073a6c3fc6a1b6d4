"""Bad arguments get a clear error, before anything is written."""

import re

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import E4M3, E5M2
from tests.helpers.promises import assert_same_bits


def raises(op, message):
    return pytest.raises((RuntimeError, torch.jit.Error), match=f"{op}: .*{re.escape(message)}")


def cast_args(device):
    out, out_t = (torch.zeros(shape, device=device).to(E4M3) for shape in [(2, 3, 8), (8, 6)])
    scale, amax, noop = (torch.tensor([value], device=device) for value in (2.0, 0.0, 0.0))
    x = torch.ones(2, 3, 8, device=device)
    return {"x": x, "scale": scale, "dtype": E4M3, "amax": amax, "noop": noop, "out": out, "out_t": out_t}


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda a: a["x"].double(), "x must be bfloat16, float16 or float32, got float64"),
        ("x", lambda a: a["x"].to(E5M2), "x must be bfloat16, float16 or float32, got float8_e5m2"),
        ("dtype", lambda a: torch.int8, "dtype must be float8_e4m3fn, float8_e5m2, float8_e4m3fnuz or"),
        ("scale", lambda a: a["scale"].half(), "scale must be float32, got float16"),
        ("scale", lambda a: a["scale"].expand(3), "scale must have one element, got shape [3]"),
        ("amax", lambda a: a["amax"][:0], "amax must have one element, got shape [0]"),
        ("amax", lambda a: a["scale"], "amax must not share memory with scale"),
        ("amax", lambda a: a["x"][1, 1, 1], "amax must not share memory with x"),
        ("noop", lambda a: a["noop"].bool(), "noop must be float32, got bool"),
        ("out", lambda a: None, "noop needs out and out_t"),
        ("out_t", lambda a: None, "noop needs out and out_t"),
        ("out", lambda a: a["out"].view(6, 8), "out must have shape [..., C] = [2, 3, 8], got [6, 8]"),
        ("out_t", lambda a: a["out_t"].T, "out_t must have shape [C, R] = [8, 6], got [6, 8]"),
        ("out", lambda a: a["out"].view(E5M2), "out must be float8_e4m3fn, got float8_e5m2"),
        ("out", lambda a: a["x"].view(E4M3)[..., 8:16], "out must not share memory with x"),
        ("out_t", lambda a: a["out"].view(8, 6), "must not share memory with out"),
        ("out_t", lambda a: a["out_t"][:1].expand(8, 6), "out_t must be viewable as a matrix whose elements do not"),
        ("out", lambda a: a["out"].view(3, 2, 8).transpose(0, 1), "got shape [2, 3, 8] and strides [8, 16, 1]"),
    ],
)
def test_cast_transpose(device, scripted, name, change, message):
    args = cast_args(device)
    tensors = [value for value in args.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    function = torch.jit.script(tw.fp8_cast_transpose) if scripted else tw.fp8_cast_transpose
    with raises("fp8_cast_transpose", message):
        function(**args | {name: change(args)})
    assert_same_bits(tensors, before)


@pytest.mark.parametrize("name", ["scale", "amax", "noop", "out", "out_t"])
def test_an_argument_on_another_device(gpu, name):
    for own, other in [(gpu, "cpu"), ("cpu", gpu)]:
        args = cast_args(own)
        with raises("fp8_cast_transpose", f"{name} must be on the device of x, {own}, got {other}"):
            tw.fp8_cast_transpose(**args | {name: args[name].to(other)})
        assert not args["amax"].any() and not args["out"].float().any()


def test_noop_without_outputs():
    x, one = torch.ones(4, 4), torch.ones(1)
    with raises("fp8_cast", "noop needs out"):
        tw.fp8_cast(x, one, noop=one)
    with raises("transpose", "noop needs out"):
        tw.transpose(x, one)
    with raises("fp8_multi_cast_transpose", "noop needs outs and outs_t"):
        tw.fp8_multi_cast_transpose([x], [one], noop=one)


def test_transpose_in_place(device):
    x = torch.ones(4, 4, device=device)
    with raises("transpose", "out must not share memory with x"):
        tw.transpose(x, out=x)


X, ONE = torch.ones(4, 256), torch.ones(1)
DATA = X.to(E4M3)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("fp8_cast", (X.long(), ONE), "x must be bfloat16, float16 or float32, got int64"),
        ("fp8_cast", (X.to_sparse(), ONE), "x must be dense, got a sparse"),
        ("fp8_cast", (X, ONE.to_sparse()), "scale must be dense, got a sparse"),
        ("transpose", (X.double(),), "x must have a dtype of 1, 2 or 4 bytes, got float64"),
        ("fp8_amax", (X.int(),), "x must be bfloat16, float16 or float32, got int32"),
        ("fp8_cast_transpose_dbias", (X.double(), ONE), "grad must be bfloat16, float16 or float32, got float64"),
        ("fp8_cast_transpose_dact_dbias", (X, X, "tanh", ONE), "must be relu, silu, gelu or gelu_tanh, got 'tanh'"),
        ("fp8_cast_transpose_dact_dbias", (X, X.T, "relu", ONE), "x must have shape [..., C] = [4, 256], got [256, 4]"),
        ("fp8_cast_transpose_dact_dbias", (X, X.half(), "relu", ONE), "x must have the dtype of grad, float32, got"),
        ("fp8_multi_cast_transpose", ([X, X], [ONE]), "scales must hold as many tensors as xs, 2, got 1"),
        ("fp8_multi_cast_transpose", ([X, X.half()], [ONE, ONE]), "xs[1] must have the dtype of xs[0], float32, got"),
        ("fp8_multi_cast_transpose", ([X, X], [ONE, X]), "scales[1] must have one element, got shape [4, 256]"),
        ("fp8_multi_cast_transpose", ([X, X.to_sparse()], [ONE, ONE]), "xs[1] must be dense, got a sparse"),
        ("fp8_quantize_blockwise", (X[0],), "x must have two dimensions or more, got shape [256]"),
        ("fp8_quantize_blockwise", (X, E4M3, (1, 32)), "block must be [1, 128], [128, 128] or [1, -1], got [1, 32]"),
        ("fp8_quantize_blockwise_both", (X, torch.float16), "dtype must be float8_e4m3fn, float8_e5m2,"),
        ("fp8_dequantize", (X, ONE), "data must be float8_e4m3fn, float8_e5m2,"),
        ("fp8_dequantize", (DATA, ONE, E5M2), "dtype must be bfloat16, float16 or float32, got float8_e5m2"),
        ("fp8_dequantize", (DATA, ONE.half()), "scale_inv must be float32, got float16"),
        ("fp8_dequantize", (DATA, X[:2, :4]), "or shape [4, 2] or shape [1, 2] or shape [4, 1], got shape [2, 4]"),
        ("fp8_scale_from_amax", (X.half(),), "amax must be float32, got float16"),
        ("fp8_scale_from_amax", (ONE, E4M3, 101), "margin must be within -100..100, got 101"),
        ("fp8_update_scales", ([ONE], [], [ONE]), "histories must hold as many tensors as amaxes, 1, got 0"),
        ("fp8_update_scales", ([ONE], [X], [ONE]), "amaxes[0] must have shape [N] = [4], one element for each row"),
        ("fp8_update_scales", ([ONE], [X[0, :0]], [ONE]), "histories[0] must have shape [H] or [N, H], with H at"),
        ("fp8_update_scales", ([ONE], [X[0]], [ONE]), "must not share memory with"),
    ],
)
def test_every_operator(operator, name, args, message):
    with raises(name, message):
        operator(name)(*args)


def test_a_bad_last_tensor_leaves_the_first_unwritten(device):
    xs, scales = list(torch.ones(300, 4, 4, device=device)), [torch.ones(1, device=device)] * 300
    outs, outs_t = torch.zeros(2, 300, 4, 4, device=device).to(E4M3)
    with raises("fp8_multi_cast_transpose", "outs_t[299] must have shape [C, R] = [4, 4], got [3, 4]"):
        tw.fp8_multi_cast_transpose(xs, scales, outs=list(outs), outs_t=[*outs_t[:-1], outs_t[-1, :3]])
    assert not outs.float().any()

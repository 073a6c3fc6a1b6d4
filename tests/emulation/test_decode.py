"""The Hadamard and ternary kernels that AMD's GPUs get, run on the CPU with 64 and with 32 lanes."""

import pytest
import torch

from tests.hadamard.reference import assert_meets_error_rule, every_dtype, every_operator, operands
from tests.helpers.promises import assert_same_bits, layouts
from tests.ternary.reference import assert_is_linear, dequantize, either_group, in_two_bits, quantize, random_packed
from tilewright.ops.decoding import Source


# Rows that share a block, an odd number of warps, several pieces, and butterflies between warps.
@pytest.mark.parametrize(
    ("rows", "width", "block", "dtype"),
    [
        (7, 96, 32, torch.float32),
        (150, 96, 32, torch.bfloat16),
        (61, 384, 128, torch.float32),
        (61, 512, 512, torch.float16),
        (5, 768, 256, torch.float16),
        (3, 5120, 1024, torch.bfloat16),
        (2, 10240, 2048, torch.bfloat16),
        (50, 1024, 512, torch.float16),
    ],
)
def test_transforms_in_every_kernel(emulated, rows, width, block, dtype):
    x, other, weight, signs = operands([rows, width], dtype, "cpu")
    results = every_operator(emulated, x, other, weight, signs, block)
    assert_meets_error_rule(results, x, other, weight, signs, block)
    assert_same_bits(results[3:4], [emulated.hadamard(results[2], block, signs)])
    for sign_type in (torch.int64, torch.float64, torch.float8_e4m3fn):
        assert_same_bits(results[3:4], [emulated.hadamard(results[2], block, signs.to(sign_type))])
    for first in (x[:1], layouts(x[:1])["offset"]):
        alone = every_operator(emulated, first, other[:1], weight.float(), signs.char(), block)
        assert_same_bits(alone, [result[:1] for result in results])


@pytest.mark.parametrize("shape", [(19, 520), (3, 77), (50, 24), (9, 1101), (2, 8200), (2, 16401)], ids=str)
def test_gradients(emulated, shape):
    x, grad, weight, _ = operands(shape, torch.float32, "cpu")

    def gradients(ops):
        return [*ops._rms_norm_backward(grad, x, weight, 0.1, True), *ops._swiglu_backward(grad, x, x.flip(0))]

    torch.testing.assert_close(gradients(emulated), gradients(torch.ops.tilewright))


@every_dtype
@pytest.mark.parametrize("width", [3, 77, 1101, 2050])
def test_a_row_that_starts_anywhere_keeps_its_bits(emulated, dtype, width):
    """Alone, it is read element by element."""
    x, grad, weight, _ = operands([9, width], dtype, "cpu")

    def both_passes(rows):
        grad_x, _ = emulated._rms_norm_backward(grad[rows], x[rows], weight.float(), 0.1, False)
        return [emulated.rms_norm(x[rows], weight, 0.1), grad_x]

    together = both_passes(slice(None))
    torch.testing.assert_close(together[0], torch.ops.tilewright.rms_norm(x, weight, 0.1))
    assert_same_bits(together, [torch.stack(rows) for rows in zip(*map(both_passes, range(9)), strict=True)])


@every_dtype
@either_group
def test_packing(emulated, dtype, group):
    weight, ids = torch.randn(5, 3 * group).to(dtype), torch.tensor([4, 0, 4])
    for view in (weight, layouts(weight)["transposed"]):
        assert torch.equal(emulated.pq2_quantize(view, group), quantize(weight, group))
    packed = random_packed(5, 3 * group, "cpu", group)
    assert torch.equal(emulated.pq2_embedding(ids, packed, dtype, group), dequantize(packed, group).to(dtype)[ids])


@every_dtype
@either_group
def test_linear(emulated, dtype, group):
    packed, bias = random_packed(19, 5 * group, "cpu", group), torch.randn(19).to(dtype)
    x = torch.randn(33, 5 * group).to(dtype)
    one, eleven, all_tokens = (emulated.pq2_linear(x[:tokens], packed, bias, group) for tokens in (1, 11, 33))
    assert_same_bits([one], [eleven[:1]])
    for out in (eleven, all_tokens):
        assert_is_linear(out, x[: len(out)], packed, bias, group)


def test_one_bit_weights(emulated):
    packed, x = random_packed(19, 640, "cpu", bits=1), torch.randn(11, 640).bfloat16()
    assert_is_linear(emulated.pq2_linear(x, packed, bits=1), x, in_two_bits(packed))
    assert torch.equal(emulated.pq2_dequantize(packed, bits=1), dequantize(in_two_bits(packed)).float())


def test_the_operators_of_a_decoding_step(emulated):
    x, y, weight, signs = operands([3, 1, 768], torch.float16, "cpu")
    norm, taps, history, caches = (
        weight[:64].float(),
        torch.randn(768, 4),
        x.repeat(1, 3, 1),
        torch.randn(2, 3, 9, 3, 64),
    )

    def results(ops):
        held, (keys, values) = history.clone(), caches.half()
        heads = x.view(3, 1, 12, 64).split([6, 3, 3], dim=2)
        return [
            ops._layer_input(Source.SIGMOID_GATE, x, y, None, 0.0, 256, signs, 128, 2)[0],
            ops._layer_input(Source.GATED_NORM, x, y, norm, 1e-6, None, None, 0, 0)[0],
            *ops._delta_step_inputs(y, taps, held, x, y[:, 0] / 32),
            ops._attention_step(*heads, norm, norm, 1e-6, norm[:8], 1.0, torch.tensor([0, 4, 8]), keys, values),
            held,
            keys,
            values,
        ]

    torch.testing.assert_close(results(emulated), results(torch.ops.tilewright), rtol=4e-3, atol=4e-3)

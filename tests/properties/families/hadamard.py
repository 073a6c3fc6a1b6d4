import math
from functools import partial

import torch

import tilewright as tw
from tests.hadamard import reference
from tests.properties.case import differentiable
from tests.properties.draw import FLOATS
from tilewright.ops.hadamard import BLOCKS

BUDGET, WIDEST_NORM = 2**15, 32768


def shape_of(draw, block):
    *lead, cols = draw.shape(BUDGET // 2 if block else BUDGET, [1, *[2] * 6, 3, 3, 4])
    cols = min(cols, WIDEST_NORM)
    if not block:
        return [*lead, cols]
    width = -(-cols // block) * block
    if lead and "rows" not in draw.fixed:  # as many elements as were drawn
        lead[-1] = math.ceil(lead[-1] * cols / max(width, 1))
    return [*lead, width]


def stages(draw, name):
    """Any of the family's operators, from the stages in its name."""
    dtype, rotates, norms = draw.pick("dtype", FLOATS), "hadamard" in name, "rms_norm" in name
    block = draw.pick("block", [*BLOCKS, *BLOCKS[:6]]) if rotates else None
    shape = shape_of(draw, block)
    tensor = partial(draw.tensor, shape, dtype, specials=[torch.nan])
    operands, options = [tensor() for _ in range(2 if name.startswith(("add", "swiglu")) else 1)], {}
    if norms:
        operands.append(draw.tensor(shape[-1:], draw.pick("weight_dtype", [dtype, dtype, *FLOATS])))
        options["eps"] = draw.pick("eps", [1e-3, 0.5] if dtype == torch.float16 else [1e-6, 1e-6, 0.5])
    if name == "hadamard":
        options["inverse"] = draw.flag("inverse")
    constants = []
    if rotates:
        signs = (draw.integers(0, 2, shape[-1:]) * 2 - 1).to(
            draw.pick("signs_dtype", [*FLOATS, torch.int8, torch.int64])
        )
        constants = [block, draw.stored(signs) if draw.flag("signs", 0.7) else None]

    def function(*args):
        rotation = dict(zip(["block", "signs"], args[len(operands) :], strict=False))
        return getattr(tw, name)(*args[: len(operands)], **options, **rotation)

    def formula(x, *args, transform=reference.hadamard):
        x = total = x + args[0] if name.startswith("add") else x
        if norms:
            x = reference.rms_norm(x, args[len(operands) - 2], options["eps"]).to(x.dtype)
        elif name.startswith("swiglu"):
            x = reference.swiglu(x, args[0])
        x = transform(x, *args[-2:], options.get("inverse", False)) if rotates else x
        return [x, total] if name.startswith("add") else x

    magnitude = partial(formula, transform=lambda x, block, *_: reference.hadamard_of_magnitudes(x, block))
    grads = [tensor(scale=0.125) for _ in range(2 if name.startswith("add") else 1)]
    return differentiable(draw, function, formula, operands, grads, constants, magnitude)


BUILDERS = {
    name: partial(stages, name=name)
    for name in ["hadamard", "rms_norm", "rms_norm_hadamard", "add_rms_norm_hadamard", "swiglu", "swiglu_hadamard"]
}

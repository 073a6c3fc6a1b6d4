"""A linear layer whose parameters are DTensors: each rank casts and multiplies its own shards."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _placements(of_weight: Placement, of_input: Placement, last: int) -> tuple[Placement, ...]:
    """Along one dimension of the mesh: of the input, its gradient, the parameters' gradients and the result."""
    if of_weight.is_shard(0):
        return Replicate(), Partial(), of_weight, Shard(last)
    if of_weight.is_shard(1):
        return Shard(last), Shard(last), of_weight, Partial()
    if of_input.is_shard() and not of_input.is_shard(last):
        return of_input, of_input, Partial(), of_input
    return Replicate(), Replicate(), Replicate(), Replicate()


def run_on_shards(linear: Linear, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    assert isinstance(weight, DTensor)
    mesh = weight.device_mesh
    if not isinstance(input, DTensor) or input.device_mesh != mesh:
        got = input.device_mesh if isinstance(input, DTensor) else "a plain tensor"
        raise ValueError(f"input must be a DTensor on the weight's mesh, {mesh}, got {got}")
    pairs = zip(weight.placements, input.placements, strict=True)
    inputs, input_grads, parameter_grads, outputs = zip(
        *(_placements(*pair, input.dim() - 1) for pair in pairs), strict=True
    )
    # Partial sums would each take the bias.
    fuses_bias = isinstance(bias, DTensor) and bias.placements == weight.placements and Partial() not in outputs
    local = linear(
        input.redistribute(placements=inputs).to_local(grad_placements=input_grads),
        weight.to_local(grad_placements=parameter_grads),
        bias.to_local(grad_placements=parameter_grads) if isinstance(bias, DTensor) and fuses_bias else None,
    )
    like = torch.empty(*input.shape[:-1], weight.shape[0], device="meta")
    out = DTensor.from_local(local, mesh, outputs, shape=like.shape, stride=like.stride())
    return out if bias is None or fuses_bias else out + bias.to(out.dtype)

"""A model's layers on operators whose rows keep their bits. Each class goes in front of the layer's own."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...ops.hadamard import rms_norm, swiglu
from ...ops.linear import linear
from ._exact import exactly


class Invariant:
    """Its subclasses are made as models need them, so a pickle names their two bases."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty_layer, type(self).__bases__, self.__getstate__()


@cache
def invariant_class(form: type, own: type) -> type:
    """Under its own name, by which transformers and its users find layers."""
    return type(own.__name__, (form, own), {"__module__": own.__module__})


def _empty_layer(form: type, own: type) -> Any:
    return object.__new__(invariant_class(form, own))


class Linear(Invariant):
    def forward(self: Any, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class RmsNorm(Invariant):
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)


class Mlp(Invariant):
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class Rotary(Invariant):
    @torch.no_grad()
    def forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids[..., None].float() * self.inv_freq.to(x.device, torch.float32)
        cos, sin = ((exactly(name, angles) * self.attention_scaling).to(x.dtype) for name in ("cos", "sin"))
        if self.config.model_type == "gpt_oss":  # whose layers turn the two halves apart
            return cos, sin
        return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)


class Router(Invariant):
    """Of equal logits the first wins, where `topk` may choose by the size of the batch."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = linear(hidden_states.reshape(-1, self.hidden_dim), self.weight, getattr(self, "bias", None))
        index = logits.detach().argsort(dim=-1, descending=True, stable=True)[:, : self.top_k]
        if getattr(self, "norm_topk_prob", True):
            return logits, exactly("softmax", logits.gather(1, index).float()), index
        return logits, exactly("softmax", logits.float()).gather(1, index), index

"""The state of a module that may apply a Hadamard rotation."""

from typing import Any

import torch
from torch import Tensor

from ..ops.hadamard import BLOCKS

Device = torch.device | str | int | None

MAX_WIDTH = 32768


def check_block(block: int, width: int) -> None:
    if block not in BLOCKS:
        raise ValueError(f"block must be a power of two from {BLOCKS[0]} to {BLOCKS[-1]}, got {block}")
    if width % block or width > MAX_WIDTH:
        raise ValueError(f"a rotated width must be a multiple of block {block}, up to {MAX_WIDTH}, got {width}")


class RotatedModule(torch.nn.Module):
    """Holds `block` and `signs`, and refuses a state dict that was saved with another block or group.

    A rotated module always has signs of its own, all +1 by default, so it can load any others. The buffer `layout` is
    `[group, block]`, with 0 for none: a tensor, so that safetensors and TorchScript files keep it too.
    """

    layout: Tensor
    signs: Tensor | None

    def __init__(self, width: int, block: int | None, signs: Tensor | None, device: Device, group: int = 0) -> None:
        torch.nn.Module.__init__(self)  # not that of a second base, such as Linear
        if block is None:
            if signs is not None:
                raise ValueError("signs need a block, got block=None")
        else:
            check_block(block, width)
            signs = torch.ones(width, dtype=torch.int8, device=device) if signs is None else _own(signs, width, device)
        self.group = group
        self.block = block
        self.register_buffer("signs", signs)
        self.register_buffer("layout", torch.tensor([group, block or 0], device=device))

    def _if_block_fits(self, result: Tensor) -> Tensor:
        """A scripted module loads a state dict without the check below. Another group would change the shapes."""
        if torch.jit.is_scripting():
            block = self.block
            expected = 0 if block is None else block
            fits = self.layout[1] == expected
            if not fits.is_cpu:
                return torch.where(fits, result, torch.nan)
            if not bool(fits):
                raise RuntimeError(f"layout must have this module's block {expected}, got {int(self.layout[1])}")
        return result

    def _check_layout(self, state_dict: dict[str, Any], prefix: str) -> None:
        stored, expected = state_dict.get(prefix + "layout"), [self.group, self.block or 0]
        if stored is not None and not stored.is_meta and stored.tolist() != expected:
            raise RuntimeError(
                f"{prefix}layout, which is [group, block] with 0 for none, must be this module's {expected}, "
                f"got {stored.tolist()} in the state dict"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._check_layout(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _own(signs: Tensor, width: int, device: Device) -> Tensor:
    if signs.shape != (width,):
        raise ValueError(f"signs must have shape [{width}], got {list(signs.shape)}")
    if not signs.is_meta and len(wrong := signs[signs.abs() != 1]):
        raise ValueError(f"signs must be +1 or -1, got {wrong[0].item()}")
    return signs.detach().to(device=device, dtype=torch.int8, copy=True)

"""Reads the prism.hadamard keys, which say what tensors are stored in a rotated basis."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...nn._rotated import MAX_WIDTH, check_block
from ...ops.hadamard import BLOCKS
from ._metadata import Metadata
from ._tensor_table import StoredTensor

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

_PREFIX = "prism.hadamard."
TIED_OUTPUT = _PREFIX + "tied_output"
_VERSION = _PREFIX + "version"
_BLOCK_SIZE = _PREFIX + "block_size"
_TRANSFORM = _PREFIX + "transform"
_AXIS = _PREFIX + "axis"
_SIGN_MODE = _PREFIX + "sign_mode"
_SIGN_WIDTHS = _PREFIX + "sign_widths"
_SIGN_VALUES = _PREFIX + "sign_values"
_WEIGHT_NAMES = _PREFIX + "weight_names"
_INVERSE_NAMES = _PREFIX + "inverse_weight_names"
GDN_V_GROUPED = _PREFIX + "gdn_v_grouped"


class Rotation(NamedTuple):
    block: int | None = None
    signs: Tensor | None = None


NO_ROTATION = Rotation()


def read_rotations(metadata: Metadata, stored: dict[str, StoredTensor]) -> dict[str, Rotation]:
    """The rotation of each tensor that has one. Tensors of one width get the same."""
    # A lone tied_output of false claims nothing, and the fork reads such a file as unrotated.
    tied = metadata.one_of(TIED_OUTPUT, [False, True], False)
    if not tied and not any(key.startswith(_PREFIX) and key != TIED_OUTPUT for key in metadata):
        return {}
    version = metadata.one_of(_VERSION, [1, 2])
    if (version == 2) != tied:
        raise ValueError(f"key {_VERSION} must be {1 + tied} when {TIED_OUTPUT} is {tied}, got {version}")
    block = metadata.one_of(_BLOCK_SIZE, BLOCKS)
    metadata.one_of(_TRANSFORM, ["normalized-sylvester-walsh-hadamard"])
    metadata.one_of(_AXIS, ["input-last-dimension"])
    metadata.one_of(GDN_V_GROUPED, [False, True], False)
    explicit = metadata.one_of(_SIGN_MODE, ["identity", "explicit"]) == "explicit"
    signs = _signs_by_width(metadata, block) if explicit else {}
    listed = _listed_tensors(metadata)
    metadata.refuse_unexamined(_PREFIX, harmless=["sign_widths", "sign_values"])

    rotations = {}
    for key, name in listed:
        if name not in stored:
            raise ValueError(f"key {key} lists tensor {name!r:.100}, which the file lacks")
        if name in rotations:
            raise ValueError(f"key {key} lists tensor {name} twice")
        shape = stored[name].shape
        if len(shape) < 2:
            raise ValueError(f"key {key} must list matrices, but tensor {name} has shape {list(shape)}")
        try:
            check_block(block, shape[-1])
        except ValueError as error:
            raise ValueError(f"tensor {name}: {error}") from error
        if explicit and shape[-1] not in signs:
            raise ValueError(f"key {_SIGN_WIDTHS} lacks {shape[-1]}, the width of tensor {name}")
        rotations[name] = Rotation(block, signs.get(shape[-1]))

    if tied != (EMBEDDING in rotations and HEAD not in stored):
        raise ValueError(
            f"key {TIED_OUTPUT} must be true exactly when {_INVERSE_NAMES} lists {EMBEDDING} "
            f"and the file has no {HEAD}, got {tied}"
        )
    return rotations


def _listed_tensors(metadata: Metadata) -> list[tuple[str, str]]:
    forward = metadata.list_of(_WEIGHT_NAMES, str)
    if not forward:
        raise ValueError(f"key {_WEIGHT_NAMES} must list a tensor, got none")
    if EMBEDDING in forward:
        raise ValueError(f"key {_WEIGHT_NAMES} lists {EMBEDDING}, which belongs in {_INVERSE_NAMES}")
    inverse = metadata.one_of(_INVERSE_NAMES, [[], [EMBEDDING]], [])
    return [(_WEIGHT_NAMES, name) for name in forward] + [(_INVERSE_NAMES, name) for name in inverse]


def _signs_by_width(metadata: Metadata, block: int) -> dict[int, Tensor]:
    widths, values = metadata.list_of(_SIGN_WIDTHS, int), metadata.list_of(_SIGN_VALUES, int)
    metadata.checked(
        _SIGN_WIDTHS,
        f"distinct multiples of the block size {block}, up to {MAX_WIDTH}",
        lambda _: 0 < len(set(widths).intersection(range(block, MAX_WIDTH + 1, block))) == len(widths),
    )
    if len(values) != sum(widths):
        raise ValueError(f"key {_SIGN_VALUES} must have {sum(widths)} items, the sum of the widths, got {len(values)}")
    if wrong := set(values) - {1, -1}:
        raise ValueError(f"key {_SIGN_VALUES} must hold only +1 and -1, got {min(wrong)}")
    return dict(zip(widths, torch.tensor(values, dtype=torch.int8, device="cpu").split(widths), strict=True))

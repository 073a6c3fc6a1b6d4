"""torch's private names stay in one file, so that a new release can break only that."""

import ast
from pathlib import Path

import torch
from torch.distributed import distributed_c10d
from torch.distributed.tensor import DTensor

PACKAGE = Path(__file__).parents[2] / "python/tilewright"
# Those that torch's docs tell a subclass of Module to override, and those of any NamedTuple.
ALLOWED = {"_apply", "_load_from_state_dict", "_save_to_state_dict", "_replace", "_fields"}
OWNERS = [torch, torch.Tensor, DTensor, torch.nn.Module(), torch.ops.aten.add.Tensor, torch.autograd.forward_ad]
OWNERS += [torch.autograd.Variable, torch.utils, distributed_c10d]


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names]
            yield from (name for name in names if name.startswith("torch.") and "._" in name)
        name = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else None
        is_private = isinstance(name, str) and name.startswith("_") and not name.endswith("__")
        if is_private and name not in ALLOWED and any(hasattr(owner, name) for owner in OWNERS):
            yield name


def test_one_file_has_them_all():
    users = {path.name: names for path in PACKAGE.rglob("*.py") if (names := sorted(private_names(path)))}
    assert users.keys() == {"torch_private.py"}, users

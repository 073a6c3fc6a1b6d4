"""Typed wrappers of the operators, with their fake kernels, gradients and autocast rules."""

from . import flops as flops
from . import vmap_rules as vmap_rules

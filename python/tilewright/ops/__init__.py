"""Typed wrappers of the operators, with their fake kernels, gradients and autocast rules."""

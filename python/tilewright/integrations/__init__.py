"""Bridges to other packages. Each imports its package on first use."""

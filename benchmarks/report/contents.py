"""Everything that the report writes."""

from . import (
    attention,
    examples,
    float8,
    fp8,
    gemm,
    generation,
    hadamard,
    invariance,
    moe,
    mxfp8,
    overview,
    pyg,
    readme,
    scaling,
    speed_ups,
    ternary,
    tile_order,
)

# Each has a PAGE, and a rendered_page() that returns its text with the tables filled in.
PAGES = [
    readme,
    overview,
    gemm,
    moe,
    fp8,
    mxfp8,
    hadamard,
    ternary,
    attention,
    generation,
    pyg,
    float8,
    invariance,
    scaling,
    examples,
]
CHARTS = [speed_ups.chart, gemm.chart, fp8.chart, attention.chart, generation.chart, float8.chart, tile_order.chart]

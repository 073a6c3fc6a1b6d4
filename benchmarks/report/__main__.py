from . import attention, float8, fp8, gemm, moe, mxfp8, pyg, ternary

for family in (gemm, moe, fp8, mxfp8, ternary, attention, pyg, float8):
    family.PAGE.write_text(family.rendered_page())
gemm.draw_chart()
fp8.draw_chart()
attention.draw_chart()

from . import attention, fp8, gemm, moe, mxfp8, ternary

for family in (gemm, moe, fp8, mxfp8, ternary, attention):
    family.PAGE.write_text(family.rendered_page())
gemm.draw_chart()
fp8.draw_chart()
attention.draw_chart()

from . import attention, fp8, gemm, mxfp8, ternary

for family in (gemm, fp8, mxfp8, ternary, attention):
    family.PAGE.write_text(family.rendered_page())
gemm.draw_chart()
fp8.draw_chart()
attention.draw_chart()

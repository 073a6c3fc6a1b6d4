from . import fp8, gemm, mxfp8

for family in (gemm, fp8, mxfp8):
    family.PAGE.write_text(family.rendered_page())
gemm.draw_chart()
fp8.draw_chart()

from . import fp8, gemm, mxfp8, ternary

for family in (gemm, fp8, mxfp8, ternary):
    family.PAGE.write_text(family.rendered_page())
gemm.draw_chart()
fp8.draw_chart()

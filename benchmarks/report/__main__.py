from . import fp8, gemm

for family in (gemm, fp8):
    family.PAGE.write_text(family.rendered_page())
    family.draw_chart()

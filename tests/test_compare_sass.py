"""The comparison of two builds' machine code."""

from tools.compare_sass import functions, unmatched

EXIT, NOP = "0x000000000000794d", "0x0000000000007918"


def listing(architecture="sm_90a", control="0x000fea0003800000", **kernels):
    lines = ["Fatbin elf code:", f"arch = {architecture}", f"\tcode for {architecture}"]
    for name, words in kernels.items():
        lines.append(f"\t\tFunction : {name}")
        for index, word in enumerate(words):
            lines += [f"        /*{16 * index:04x}*/      MNEMONIC ;   /* {word} */", f"           /* {control} */"]
    return "\n".join(lines) + "\n"


def new_in(after, before):
    return [(function.name, function.instructions) for function in unmatched(functions(after), functions(before))]


def test_names_and_order_do_not_count():
    assert new_in(listing(c=[NOP, EXIT], d=[EXIT]), listing(a=[EXIT]) + listing(b=[NOP, EXIT])) == []


def test_instructions_control_codes_and_architectures_count():
    before = listing(a=[NOP, EXIT])
    assert new_in(listing(a=[EXIT, NOP]), before) == [("a", 2)]
    assert new_in(listing(a=[NOP, EXIT], control="0x000fc00000000000"), before) == [("a", 2)]
    assert new_in(before + listing("sm_80", b=[NOP, EXIT]), before) == [("b", 2)]


def test_a_second_copy_counts():
    assert new_in(listing(a=[EXIT], b=[EXIT]), listing(a=[EXIT])) == [("b", 1)]

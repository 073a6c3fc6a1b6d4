import re

import pytest

from policy_gradient import main
from tilewright import batch_invariant, is_batch_invariant


def test_it_learns_and_the_two_programs_agree(device, tmp_path, capsys):
    options = f"--random-weights --steps 12 --length 6 --rate 0.003 --device {device.type}".split()
    with batch_invariant(False):
        main([*options, "--plot", str(tmp_path / "plot.png")])
        assert not is_batch_invariant()
    printed = capsys.readouterr()
    plain, invariant = re.findall(r"^(?:as it comes|batch-invariant) +(\S+) +(\S+) +(\S+)$", printed.out, re.M)
    assert float(invariant[0]) > 0.3  # chance is under 0.1
    assert invariant[1:] == ("100%", "0") and float(plain[2]) > 0
    assert "12/12" in printed.err and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_that_is_not_there(tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*" + re.escape(str(tmp_path))):
        main(["--model", str(tmp_path)])

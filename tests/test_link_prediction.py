import re
import subprocess
import sys

import pytest
import torch

from link_prediction import filtered_mrr
from tests.helpers.promises import run_python
from triples import Graph, build_graph, made_up_triples, read_triples

CLEAN = [("Zürich", "in", "Switzerland"), ("New York", "in", "USA")]


@pytest.fixture
def script(pytestconfig):
    return pytestconfig.rootpath / "examples/link_prediction.py"


def test_both_models_learn_the_made_up_graph(script):
    printed = run_python(script, "--epochs", 12, "--width", 32)
    ours, theirs = (float(re.search(rf"^{name} +(\S+)", printed, re.M)[1]) for name in ("tilewright", "PyTorch"))
    assert ours > 0.1  # guessing gives 0.016
    assert ours == pytest.approx(theirs, abs=0.02)


def test_the_test_triples_are_left_out_of_training(script, tmp_path):
    lines = ["\t".join(triple) for triple in made_up_triples()[::20]]
    for name, chosen in {"clean": lines[30:], "leaky": lines, "test": lines[:30]}.items():
        (tmp_path / name).write_text("\n".join(chosen))
    clean, leaky = (
        build_graph(*map(read_triples, [tmp_path / name, tmp_path / "test"])) for name in ("clean", "leaky")
    )
    assert torch.equal(leaky.train, clean.train) and torch.equal(leaky.test, clean.test)
    printed = run_python(script, tmp_path / "leaky", "--test", tmp_path / "test", "--epochs", 1, "--width", 8)
    assert "30 test triples are in the training file too" in printed
    with pytest.raises(ValueError, match="expected training triples that are not in the test, got none among 2"):
        build_graph(CLEAN, CLEAN)


def test_filtered_mrr_by_hand():
    graph = Graph(train=torch.tensor([[0, 0, 3]]), test=torch.tensor([[0, 0, 1]]), entities=4, relations=1)
    # Tail 1 is behind 2, and behind 3, which is right too. Head 0 is last of four.
    assert filtered_mrr(lambda triples: torch.arange(4.0).expand(len(triples), 4), graph) == (1 / 2 + 1 / 4) / 2


@pytest.mark.parametrize(
    "text",
    [
        "Zürich\tin\tSwitzerland\nNew York\tin\tUSA",
        "subject\tobject\tpredicate\nZürich\tSwitzerland\tin\nNew York\tUSA\tin\n",
        "source\trelation\ttarget\nZürich\tin\tSwitzerland\nNew York\tin\tUSA\n",
        "# dst_id\tsrc_id\tedge_type\nSwitzerland\tZürich\tin\nUSA\tNew York\tin\n",
        "\ufeffZürich\tin\tSwitzerland\r\nNew York\tin\tUSA\r\n",
        'Head\tRelation\tTail\n\nZürich \tin\tSwitzerland\t\n\t\t\n"New York"\t"in"\t"USA"\nNew York\tin\tUSA\n',
    ],
)
def test_files_as_users_save_them(tmp_path, text):
    (tmp_path / "graph.tsv").write_bytes(text.encode())
    assert read_triples(tmp_path / "graph.tsv") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\tr\tb\n\na\tr\n", "line 3: expected head, relation and tail separated by tabs, got 'a\\tr'"),
        (b"a\t\tb\n", "line 1: expected head"),
        (b"a,r,b\n", "line 1: expected head"),
        ("a\tr\tb\nZürich\tr\tb\n".encode("cp1252"), "line 2: not UTF-8 text"),
        (b"\n", "expected at least one triple"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "graph.tsv").write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_triples(tmp_path / "graph.tsv")


def test_a_bad_file_ends_without_a_traceback(script, tmp_path):
    result = subprocess.run([sys.executable, script, tmp_path / "none.tsv"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        f"error: {tmp_path}/none.tsv: No such file or directory\n",
    )

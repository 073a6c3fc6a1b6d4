"""Compiling at run time, which needs no GPU, and its cache."""

import ctypes.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.fp8.reference import FORMATS, name_of
from tests.fp8.test_candidates import CALLS
from tests.helpers.promises import launches, run_python
from tilewright._explain import cast_candidates
from tilewright._info import host_module

SHIPPED = list(Path(torch.__file__).parents[1].glob("nvidia/*/lib/libnvrtc.so.*"))
pytestmark = pytest.mark.skipif(
    not SHIPPED and not ctypes.util.find_library("nvrtc"), reason="needs NVRTC: pip install nvidia-cuda-nvrtc"
)
compile_source = host_module().nvrtc.compile
COMPILE = """
import hashlib, sys, tilewright._host as host
# One write, so that the lines of several processes cannot mix.
sys.stdout.write(hashlib.sha256(host.nvrtc.compile(sys.argv[1], 90)).hexdigest() + "\\n")
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "kernel cache"
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "always")
    return folder


def sources(name, shape=(4096, 4096), source=torch.bfloat16):
    x, one = torch.empty(shape, dtype=source, device="meta"), torch.empty(1, device="meta")
    return [choice.source for choice in cast_candidates(name, *CALLS[name](x, one, one), gpu=tw.H100)]


@pytest.fixture
def text():
    return sources("fp8_cast_transpose")[0]


def is_cubin(data):
    return data.startswith(b"\x7fELF") and b"tilewright_kernel" in data


@pytest.mark.parametrize(
    ("name", "source"),
    [*((name, torch.bfloat16) for name in CALLS), ("transpose", torch.int8), ("transpose", torch.float32)],
    ids=name_of,
)
def test_every_candidate_compiles(name, source):
    texts = sources(name, source=source) + sources(name, (4100, 4099), source)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        assert texts and all(map(is_cubin, pool.map(compile_source, texts, [90] * len(texts))))


@pytest.mark.parametrize(("dtype", "capability"), list(zip(FORMATS, [80, 89, 86, 120], strict=True)), ids=name_of)
@pytest.mark.parametrize("source", [torch.float16, torch.float32], ids=name_of)
def test_other_types_and_gpus_compile(source, dtype, capability):
    x = torch.empty(520, 4099, dtype=source, device="meta")
    candidates = cast_candidates("fp8_cast_transpose", x, torch.empty(1), dtype, gpu=tw.H100)
    assert is_cubin(compile_source(candidates[-1].source, capability))


def test_a_compile_takes_under_2_s_and_a_load_under_20_ms(text):
    compile_source(text, 80)  # opens NVRTC
    seconds = []
    for _ in range(2):
        start = time.thread_time()  # which other work on the machine does not stretch
        compile_source(text, 90)
        seconds.append(time.thread_time() - start)
    assert seconds[0] < 2 and seconds[1] < 0.02


def test_entries_are_kept_apart_and_reused(cache, text):
    requests = [(text, 90), (text, 80), (sources("transpose")[0], 90)]
    cubins = [compile_source(*request) for request in requests]
    files = {path: path.stat().st_ino for path in cache.iterdir()}
    assert len(files) == len(set(cubins)) == 3
    assert [compile_source(*request) for request in requests] == cubins
    assert {path: path.stat().st_ino for path in cache.iterdir()} == files


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-100], lambda old: old[:900] + b"\xff" * 8 + old[908:]]
)
def test_a_damaged_entry_is_replaced(cache, text, damage):
    expected = compile_source(text, 90)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compile_source(text, 90) == expected
    assert entry.read_bytes() == whole


@pytest.mark.parametrize("obstacle", ["a read-only folder", "a file"])
def test_a_cache_that_cannot_be_written_costs_only_the_compile(cache, text, obstacle):
    cache.touch() if obstacle == "a file" else cache.mkdir(0o555)  # root can write to the folder
    assert is_cubin(compile_source(text, 90))


def test_the_default_folder(tmp_path, monkeypatch, text):
    monkeypatch.delenv("TILEWRIGHT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_source(text, 90)
    assert len(list(tmp_path.glob("tilewright/*.cubin"))) == 1


def test_eight_ranks_start_at_once(cache, text):
    ranks = f"import os, tilewright\nfor _ in range(3): os.fork()\n{COMPILE}"
    digests = run_python("-c", ranks, text).split()
    assert len(digests) == 8 and len(set(digests)) == 1
    (entry,) = cache.iterdir()
    assert entry.read_bytes().endswith(compile_source(text, 90))


def test_a_failure_reports_the_log(cache):
    with pytest.raises(RuntimeError, match=r"NVRTC failed for sm_90: .*no_such_type"):
        compile_source("no_such_type x;", 90)
    assert not cache.exists()


@pytest.mark.skipif(not SHIPPED, reason="this torch has no NVRTC wheel beside it")
def test_no_toolkit_is_needed(text):
    program = f"{COMPILE}print(open('/proc/self/maps').read())"
    bare = {name: value for name, value in os.environ.items() if "CUDA" not in name and name != "LD_LIBRARY_PATH"}
    maps = subprocess.check_output([sys.executable, "-c", program, text], env=bare | {"PATH": ""}, text=True)
    loaded = {Path(line.split(maxsplit=5)[-1]).parent for line in maps.splitlines() if "libnvrtc" in line}
    assert loaded and loaded <= {path.resolve().parent for path in SHIPPED}


FIRST_CALL_IN_A_GRAPH = """
import torch, tilewright as tw
x, scale, graph = torch.zeros(300, 200, device="cuda"), torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out, out_t = tw.fp8_cast_transpose(x, scale)
x.fill_(3)
graph.replay()
print(out.float().mean().item(), out_t.float().mean().item())
"""


@pytest.mark.parametrize(("use", "entries"), [("always", 1), ("never", 0)])
def test_a_first_call_inside_graph_capture(cuda, cache, monkeypatch, use, entries):
    monkeypatch.setenv("TILEWRIGHT_NVRTC", use)
    assert run_python("-c", FIRST_CALL_IN_A_GRAPH).split() == ["3.0", "3.0"]
    assert len(list(cache.glob("*"))) == entries


WHILE_COMPILING = """
import sys, time, torch, tilewright as tw
from tests.helpers.promises import launches
x, scale = torch.randn(4099, 4096, device="cuda").bfloat16(), torch.ones(1, device="cuda")
def results():
    return [out.view(torch.uint8) for out in tw.fp8_cast_transpose(x, scale)]
def is_compiled():
    return any("tilewright_kernel" in name for name in launches(results))
first = results()
if sys.argv[1] == "exit":
    sys.exit()
deadline = time.time() + 60
while not is_compiled():
    assert time.time() < deadline
print(all(map(torch.equal, first, results())))
"""


def test_the_compiled_kernel_takes_over_with_the_same_bits(cuda):
    assert run_python("-c", WHILE_COMPILING, "stay", cwd=Path(__file__).parents[2]).strip() == "True"


def test_a_repeated_shape_follows_the_switch(cuda, monkeypatch):
    x, scale = torch.ones(300, 200, device="cuda"), torch.ones(1, device="cuda")
    for use in ("always", "never", "always"):
        monkeypatch.setenv("TILEWRIGHT_NVRTC", use)
        (name,) = launches(lambda: tw.fp8_cast_transpose(x, scale))
        assert ("tilewright_kernel" in name) == (use == "always")


def test_a_process_can_end_during_a_compile(cuda, cache):
    run_python("-c", WHILE_COMPILING, "exit", cwd=Path(__file__).parents[2])
    assert [entry.suffix for entry in cache.iterdir()] == [".cubin"]


# Runs STATEMENT whenever the library looks up a `name` of NVRTC's.
DLSYM = """
#include <dlfcn.h>
#include <unistd.h>
#include <cstring>
extern "C" void* dlsym(void* library, const char* name) noexcept {
  static const auto real = reinterpret_cast<void* (*)(void*, const char*)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"));
  if (!std::strncmp(name, "nvrtc", 5)) { STATEMENT; }
  return real(library, name);
}
"""
SLOW_NVRTC = 'if (!std::strcmp(name, "nvrtcCompileProgram") && write(1, "compiling\\n", 10)) sleep(60)'
HIDE_NVRTC = "return nullptr"  # as if it were too old to have them
CHANGING_SHAPES = """
import os, random, time, torch, tilewright as tw
values, scale = torch.randn(4200 * 4200, device="cuda").bfloat16(), torch.ones(1, device="cuda")
random.seed(0)
start = time.time()
while time.time() < start + 5:
    rows, cols = random.randrange(1, 4200), random.randrange(1, 4200)
    tw.fp8_cast_transpose(values[: rows * cols].view(rows, cols), scale)
torch.cuda.synchronize()
print(time.time() - start < 30, flush=True)
os._exit(0)
"""


def run_with_preloaded(statement, program, folder, **variables):
    compiler = [os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "shim.so"]
    subprocess.run(compiler, input=DLSYM.replace("STATEMENT", statement), text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(folder / "shim.so"), **variables}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_no_call_waits_for_the_compiler(cuda, tmp_path):
    assert run_with_preloaded(SLOW_NVRTC, CHANGING_SHAPES, tmp_path).stdout.split() == ["compiling", "True"]


WITHOUT_NVRTC = """
import os, time, torch, tilewright as tw
for source in [torch.bfloat16, torch.float16] * 3:
    time.sleep(0.3)
    x, scale = torch.full([4099, 4096], 3, device="cuda", dtype=source), torch.ones(1, device="cuda")
    assert tw.explain(tw.fp8_cast_transpose, x, scale)["forward"].name == "nvrtc"
    assert all((out.float() == 3).all() for out in tw.fp8_cast_transpose(x, scale))
os.environ["TILEWRIGHT_NVRTC"] = "always"
try:
    tw.fp8_cast_transpose(x, scale)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize("use", ["auto", "wait"])
def test_a_failing_nvrtc_gives_one_warning_and_the_built_in_kernels(cuda, tmp_path, use):
    result = run_with_preloaded(HIDE_NVRTC, WITHOUT_NVRTC, tmp_path, TILEWRIGHT_NVRTC=use)
    assert result.stderr.count("tilewright uses its built-in kernels") == 1
    assert "TILEWRIGHT_NVRTC is always, but this NVRTC lacks" in result.stdout


def test_a_bad_switch_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NVRTC", "1")
    with pytest.raises(RuntimeError, match="TILEWRIGHT_NVRTC must be auto, wait, always or never, got '1'"):
        sources("transpose")

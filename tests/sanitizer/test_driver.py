"""The parts of the driver that need no sanitizer."""

import re
import time
from argparse import Namespace

import pytest

from tests.properties import catalogue
from tests.properties.paths import available_paths
from tests.sanitizer.coverage import launched_instances
from tests.sanitizer.findings import Findings, Reader
from tests.sanitizer.kernels import CSRC, CUTLASS_KERNEL, NVRTC_KERNEL, kernels_in_sources, template_of
from tests.sanitizer.launch import stops
from tests.sanitizer.tools import ToolRun

# Prints what compute-sanitizer would for two faults in each process's first call, and dies in call 1.
STAND_IN = """#!/bin/sh
while [ "$1" != tests.sanitizer.launch ]; do shift; done
echo "========= COMPUTE-SANITIZER"
for index in $(seq "$3" "$4" 3); do
  echo "call: $index"
  [ "$index" = 1 ] && kill -SEGV $$
  [ "$index" = 0 ] && for size in 4 16; do
    echo "========= Invalid __global__ read of size $size bytes"
    echo "=========     at void tilewright::moe::<unnamed>::gate<tilewright::moe::Run<(int)$size>>(T1)+0x70"
    echo "========= "
  done
done
echo "========= ERROR SUMMARY: 2 errors"
"""


def test_every_kernel_in_the_sources_is_named():
    sources = "".join(path.read_text() for path in [*CSRC.rglob("*.cu"), *CSRC.rglob("*.cuh")])
    assert len(kernels_in_sources() - {NVRTC_KERNEL, CUTLASS_KERNEL}) == len(
        re.findall(r"^(static )?__global__", sources, re.M)
    )


def test_the_tour_launches_every_kernel():
    if "cuda-portable" not in available_paths():
        pytest.skip("only a Hopper GPU runs every kernel")
    assert set(map(template_of, launched_instances())) == kernels_in_sources()


def test_reports_are_grouped_and_a_crash_costs_one_call(tmp_path):
    (sanitizer := tmp_path / "sanitizer").write_text(STAND_IN)
    sanitizer.chmod(0o755)
    options = Namespace(sanitizer=sanitizer, random_cases=0, match="", patience=60)
    run = ToolRun("memcheck", options, time.monotonic() + 60)
    del run.stops[4:]
    run.run_share(0, 1, port=0)
    assert {key: (finding.count, list(finding.calls)) for key, finding in run.findings.items()} == {
        ("Invalid __global__ read of size N bytes", "tilewright::moe::gate"): (2, [str(run.stops[0])]),
        ("The process ended early", None): (1, [str(run.stops[1])]),
    }
    assert run.unfinished == [run.stops[1]]


@pytest.mark.parametrize(("place", "count"), [("inside", 0), ("3 bytes after", 1)])
def test_a_partial_copy_must_start_in_its_tensor(place, count):
    reader = Reader(Findings())
    for line in [
        "Invalid __global__ read of size 4 bytes",
        "    at void tilewright::gemm::tile_kernel<tilewright::gemm::TensorCoreMma<(int)64>>(T2)+0x85c0",
        f"    and is {place} the nearest allocation at 0x7f073f601a00 of size 76,826 bytes",
    ]:
        reader.take(f"========= {line}", "a call")
    reader.finish()
    assert len(reader.findings) == count


def test_memcheck_gives_the_portable_mat_vec_no_partial_copy_at_the_end():
    calls = [stop for stop in stops("memcheck", 500, "pq2_linear") if stop.path == "cuda-portable"]
    weights = [catalogue.build(stop.name, **stop.fixed)[0].args[-1][0] for stop in calls]
    assert {len(packed.memory) % 16 for packed in weights} == {0}

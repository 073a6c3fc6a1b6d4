"""Each check takes `run`, a function without arguments that returns a list of tensors."""

import contextlib
import subprocess
import sys
import warnings

import pytest
import torch


def as_bytes(tensor):
    return tensor.unsqueeze(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"tensor {index}"
        assert torch.equal(as_bytes(a), as_bytes(b)), f"tensor {index}"


@contextlib.contextmanager
def poisoned_allocations():
    """Makes torch fill each new uninitialised tensor, workspaces too, with NaN or the largest integer."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*[Dd]eterministic.*")
            yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def layouts(tensor):
    """The same values in other layouts, by name. The memory between and around them is NaN."""

    def copy_into(shape, select):
        view = select(tensor.new_full(shape, torch.nan))
        return view.copy_(tensor)

    *outer, width = tensor.shape
    count = tensor.numel()
    result = {
        "offset": copy_into([count + 2], lambda base: base[1:-1].view(tensor.shape)),
        "padded": copy_into([*outer, width + 16], lambda base: base[..., 8:-8]),
        "padded by two": copy_into([*outer, width + 2], lambda base: base[..., :-2]),
        "every other": copy_into([*outer, 2 * width], lambda base: base[..., ::2]),
    }
    if tensor.dim() >= 2:
        result["transposed"] = tensor.mT.contiguous().mT
    return result


def assert_reproducible(run, device, repeats=5):
    """The same bits each time, while other work on a second stream shifts the timing."""
    expected = run()
    for repeat in range(repeats):
        if device.type == "cuda":
            with torch.cuda.stream(torch.cuda.Stream()):
                noise = torch.ones(512 * (repeat + 1), 2048, device=device)
                noise @ noise.T
        assert_same_bits(run(), expected)


def assert_independent_of_threads(run):
    expected, threads = run(), torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 3)
    try:
        assert_same_bits(run(), expected)
    finally:
        torch.set_num_threads(threads)


def assert_never_waits(run):
    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # That sees only torch's own waits. Behind a long sleep, any wait would leave the stream empty.
    torch.cuda._sleep(10**9)
    asleep = torch.cuda.Event()
    asleep.record()
    run()
    assert not asleep.query()


def assert_follows_current_stream(run, change_inputs):
    """Work launched on any other stream would read the inputs before they change."""
    run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        change_inputs()
        actual = run()
    torch.cuda.synchronize()
    assert_same_bits(actual, run())


def assert_replays_in_graph(run, change_inputs):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for _ in range(2):
        change_inputs()
        expected = run()
        graph.replay()
        assert_same_bits(captured, expected)


def assert_refuses_capture(run, argument):
    """A graph would keep the values that an argument on the CPU has now."""
    run()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")  # torch warns of an empty graph
        with pytest.raises(
            RuntimeError, match=f"{argument} must be on cuda:0 while a CUDA graph is captured.* Move it"
        ):
            run()
    run()


def launches(run):
    """The names of what runs on the GPU."""
    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def count_launches(run):
    return len(launches(run))


def run_python(*args, cwd=None):
    """Runs a new interpreter, and returns what it printed."""
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


LOAD_AND_RUN = """
import sys, torch, tilewright
kind, folder = sys.argv[1:]
if kind == "script":
    module = torch.jit.load(f"{folder}/module.pt")
else:
    module = torch.export.load(f"{folder}/module.pt2").module()
torch.save(module(*torch.load(f"{folder}/args.pt")), f"{folder}/result.pt")
"""


def assert_survives_saving(kind, module, args, folder):
    """Saves `module`, whose forward returns a list, by "script" or "export", and runs it in a new process."""
    if kind == "script":
        torch.jit.script(module).save(folder / "module.pt")
    else:
        torch.export.save(torch.export.export(module, args), folder / "module.pt2")
    torch.save(args, folder / "args.pt")
    run_python("-c", LOAD_AND_RUN, kind, folder)
    assert_same_bits(torch.load(folder / "result.pt"), module(*args))

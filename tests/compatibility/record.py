"""Records this version's interface and stored files: python -m tests.compatibility.record

A file that exists is never written again. Run it on the oldest supported torch, whose files every later one opens, and
then on the next, for what the oldest cannot save.
"""

import io
import json
from functools import partial

import torch

import tilewright

from . import weights
from .interface import SECTIONS
from .programs import PROGRAMS
from .releases import FOLDER, name_of


def interface_file():
    lines = []
    for section, describe in SECTIONS.items():
        entries = [f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(describe().items())]
        lines.append(f'  "{section}": {{\n' + ",\n".join(entries) + "\n  }")
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def saved(save, value):
    buffer = io.BytesIO()
    save(value, buffer)
    return buffer.getvalue()


def tensors_file(make):
    return saved(torch.save, make())


def call_file(program):
    module = program()
    inputs = module.inputs()
    with torch.no_grad():
        return saved(torch.save, {"inputs": inputs, "results": module(*inputs)})


def script_file(program):
    """Without the debugging records, which hold the paths of the sources."""
    reader = torch._C.PyTorchFileReader(io.BytesIO(saved(torch.jit.save, torch.jit.script(program()))))
    buffer = io.BytesIO()
    writer = torch._C.PyTorchFileWriter(buffer)
    for name in sorted(reader.get_all_records()):
        if not name.endswith((".debug_pkl", "serialization_id")):
            content = reader.get_record(name)
            writer.write_record(name, content, len(content))
    writer.write_end_of_file()
    return buffer.getvalue()


def export_file(program, lowered=False):
    """Without the stack traces, which hold the paths of the sources."""
    module = program()
    exported = torch.export.export(module, module.inputs())
    if lowered:
        exported = exported.run_decompositions()
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    return saved(torch.export.save, exported)


def writers():
    found = {
        "interface.json": interface_file,
        "state_dicts.pt": partial(tensors_file, weights.state_dicts),
        "packed_weights.pt": partial(tensors_file, weights.packed_weights),
    }
    for name, program in PROGRAMS.items():
        found[f"{name}/call.pt"] = partial(call_file, program)
        found[f"{name}/script.pt"] = partial(script_file, program)
        found[f"{name}/export.pt2"] = partial(export_file, program)
    # Lowering rewrites the calls that write to their arguments.
    found["fp8_in_place/lowered.pt2"] = partial(export_file, PROGRAMS["fp8_in_place"], lowered=True)
    if torch.__version__ < "2.13":
        del found["mxfp8/export.pt2"]  # the file format lacks float8_e8m0fnu
    return found


def main():
    for name, write in writers().items():
        path = FOLDER / tilewright.__version__ / name
        if not path.exists():
            torch.manual_seed(0)  # the files of one program hold the same weights
            content = write()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            print(f"wrote {name_of(path)}")


if __name__ == "__main__":
    main()

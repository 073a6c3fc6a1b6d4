"""Describes what programs can use today, as {section: {name: description}}."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import torch

import tilewright
import tilewright.integrations

ROOT = Path(__file__).parents[2]


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(inspect.Signature(parameters))


def is_ours(value):
    return value.__module__.split(".")[0] == "tilewright"


def public_objects():
    found = pkgutil.iter_modules(tilewright.integrations.__path__, "tilewright.integrations.")
    integrations = [each.name for each in found if "._" not in each.name]
    for module in ["tilewright", "tilewright.nn", "tilewright.generation", *integrations]:
        module = importlib.import_module(module)
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def methods(kind):
    """Without those that it only inherits from another package."""
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base) if not name.startswith("_")}
    found = {name: getattr(kind, name) for name in names}
    return {name: value for name, value in found.items() if inspect.isroutine(value) and callable(value)}


def signatures():
    found = {}
    for name, value in public_objects():
        if inspect.isclass(value):
            found |= {f"{name}.{method}": signature(function) for method, function in methods(value).items()}
            if inspect.isfunction(value.__init__):
                found[name] = signature(value)
        elif callable(value):
            found[name] = signature(value)
    return found


def types():
    """The public classes that each constant is an instance of, and that each class derives from."""
    return {
        name: [base.__name__ for base in (value if inspect.isclass(value) else type(value)).__mro__ if is_public(base)]
        for name, value in public_objects()
        if not inspect.isroutine(value)
    }


def is_public(kind):
    if is_ours(kind):
        return any(kind is value for _, value in public_objects())
    return kind in (torch.nn.Module, torch.nn.Linear, dict, Path)


def fields():
    return {
        name: [field.name for field in dataclasses.fields(value)]
        for name, value in public_objects()
        if inspect.isclass(value) and dataclasses.is_dataclass(value)
    }


def schemas():
    found = {}
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        if namespace == "tilewright" and not name.startswith("_"):
            found[f"{name}.{schema.overload_name}".rstrip(".")] = str(schema)
    return found


CHAT_COMMAND = Path(tilewright.__file__).parent / "generation/command.py"


def flags_in(path):
    """Read from the source, with that of the scripts beside it that it imports: running them all takes seconds."""
    found = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            found += [name.value for name in node.args if name.value.startswith("-")]
        elif isinstance(node, ast.ImportFrom) and (sibling := path.with_name(f"{node.module}.py")).exists():
            found += flags_in(sibling)
        elif isinstance(node, ast.ImportFrom) and node.module == "tilewright.generation.command":
            found += flags_in(CHAT_COMMAND)
    return sorted(set(found))


def flags():
    commands = {"python -m tilewright": Path(tilewright.__file__).with_name("__main__.py")}
    commands["tilewright-chat"] = CHAT_COMMAND
    commands["python -m benchmarks"] = ROOT / "benchmarks/__main__.py"
    scripts = (path for path in ROOT.glob("examples/*.py") if "__main__" in path.read_text())
    commands |= {f"python examples/{path.name}": path for path in scripts}
    return {command: flags_in(path) for command, path in commands.items()}


def variables():
    """With the values of each switch, the default first. Read from the source, since most act only on a GPU."""
    runtime = "".join(path.read_text() for path in ROOT.glob("csrc/runtime/*"))
    build = "".join(path.read_text() for path in ROOT.glob("tools/build/*.py"))
    names = re.findall(r'"(TILEWRIGHT_\w+|XDG_\w+)"', runtime)
    names += re.findall(r'(?:environ\.get\(|find_compiler\("\w+", )"(\w+)"', build)
    switches = re.findall(r'read_switch\("(\w+)", \{(.*?)\}', runtime)
    return {name: [] for name in names} | {name: re.findall(r'"(\w+)"', values) for name, values in switches}


SECTIONS = {section.__name__: section for section in (signatures, types, fields, schemas, flags, variables)}

"""Tells an addition to the interface from a break."""

import ast
import re


def parameters(signature):
    """The positional parameters in order, the default of each named one, and which of * and ** are taken."""
    found = ast.parse(f"def function{signature}: pass").body[0].args
    positional = [argument.arg for argument in found.posonlyargs + found.args]
    defaults = dict.fromkeys(positional) | dict(zip(positional[::-1], found.defaults[::-1], strict=False))
    defaults |= {argument.arg: default for argument, default in zip(found.kwonlyargs, found.kw_defaults, strict=True)}
    defaults = {name: default and ast.unparse(default) for name, default in defaults.items()}
    keywords = {argument.arg for argument in found.args + found.kwonlyargs}
    return positional, defaults, keywords | {star for star, rest in (("*", found.vararg), ("**", found.kwarg)) if rest}


def keeps_signature(old, new):
    old_positional, old_defaults, old_accepted = parameters(old)
    positional, defaults, accepted = parameters(new)
    # A new positional parameter would take what went to *args.
    kept_positional = positional if "*" in old_accepted else positional[: len(old_positional)]
    return (
        kept_positional == old_positional
        and accepted >= old_accepted
        and all(default in (None, defaults.get(name)) for name, default in old_defaults.items())
        and all(default is not None for name, default in defaults.items() if name not in old_defaults)
    )


def schema_parts(schema):
    """Read as text: torch cannot parse every schema that it prints, and its own rule takes a SymInt for an int."""
    arguments, results = re.fullmatch(r".*?\((.*?)\) -> (.*)", schema).groups()
    return re.split(r", (?![-\d])", arguments), results


def keeps_schema(old, new):
    (old_arguments, old_results), (arguments, results) = schema_parts(old), schema_parts(new)
    kept, added = arguments[: len(old_arguments)], arguments[len(old_arguments) :]
    return results == old_results and kept == old_arguments and all("=" in text or text == "*" for text in added)


def keeps_members(old, new):
    return set(old) <= set(new)


def keeps_values(old, new):
    """The first is the default, and a variable without a list takes any value."""
    return old[:1] == new[:1] and keeps_members(old, new)


RULES = {
    "signatures": keeps_signature,
    "types": keeps_members,
    "fields": keeps_members,
    "schemas": keeps_schema,
    "flags": keeps_members,
    "variables": keeps_values,
}


def breaks(section, released, current):
    return [
        f"{name} was {old}, and is {current.get(name, 'gone')}"
        for name, old in released.items()
        if name not in current or not RULES[section](old, current[name])
    ]

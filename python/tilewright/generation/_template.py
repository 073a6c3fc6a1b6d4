"""Runs a file's chat template, which is a stranger's program, in Jinja's sandbox."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# These tags mark what a trainer learns from, and write nothing.
_TRAINING_TAGS = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """With each content as one text."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a list of one message or more, got {reprlib.repr(messages)}")
    checked = []
    for index, message in enumerate(messages):
        try:
            content = message.get("content") or ""
            text = content if isinstance(content, str) else "".join(part["text"] for part in content)
            checked.append({**message, "role": message["role"] + "", "content": text})
        except (AttributeError, KeyError, TypeError):
            wanted = 'a dict with a "role" and a text as its "content"'
            raise ValueError(f"messages[{index}] must be {wanted}, got {reprlib.repr(message)}") from None
    if checked[-1]["role"] == "user" and not checked[-1]["content"]:
        raise ValueError("the prompt must have some text, got an empty one")
    return checked


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(template).render(variables)
    except Exception as error:  # whatever the program does wrong
        raise ValueError(f"the file's chat template failed: {' '.join(str(error).split()) or repr(error)}") from error


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    """With the settings and helpers that templates are written for: transformers'."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(_TRAINING_TAGS.sub(r"{%\1 \2with \3%}", template))

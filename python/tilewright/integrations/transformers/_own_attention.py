"""Models that do not call transformers' attention interface."""

import sys
from functools import wraps
from typing import Any

from transformers import PreTrainedModel

from ._fallback import warn_once


def allow_own_attention(implementation: str) -> None:
    """Some look their attention up by the back end's name as they are built. Under ours they find their eager one."""
    check = PreTrainedModel.get_correct_attn_implementation

    @wraps(check)
    def checked(model: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == implementation:
            if not model._can_set_attn_implementation():
                warn_once(model.config.model_type, "a model's own attention layers", "eager")
            for model_type in type(model).__mro__:
                for name, classes in vars(sys.modules[model_type.__module__]).items():
                    if name.endswith("_ATTENTION_CLASSES") and "eager" in classes:
                        classes.setdefault(implementation, classes["eager"])
        return check(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[method-assign, assignment]

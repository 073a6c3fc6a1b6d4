"""Back ends for Hugging Face transformers. Needs ``pip install tilewright[transformers]``."""

__all__ = ["register"]

# transformers takes any name that contains "flash" or "sdpa" for one of its own.
_NAME = "tilewright"


def register() -> None:
    """Makes ``attn_implementation="tilewright"`` available to every model. Calling it again does no harm.

    A model then raises ``NotImplementedError``, naming the feature, if it asks for one that the back end lacks.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        message = f"{error}. The back end needs transformers 5.17 or later: pip install 'tilewright[transformers]'"
        raise type(error)(message, name=error.name) from error

    from ._attention import attention_forward
    from ._mask import build_mask

    AttentionInterface.register(_NAME, attention_forward)
    # Without a mask function of the same name, transformers drops the padding silently.
    AttentionMaskInterface.register(_NAME, build_mask)

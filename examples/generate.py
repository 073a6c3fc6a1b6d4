"""Streams one answer from a GGUF file. `tilewright-chat` takes the same options, and can also hold a conversation."""

from tilewright.generation.command import main

if __name__ == "__main__":
    main(prompt="Why is the sky blue?", max_tokens=256)

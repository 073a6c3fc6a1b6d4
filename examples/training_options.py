"""Command-line options of the examples that train a language model."""

import argparse
from pathlib import Path


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file in a folder that exists, got {text!r}")
    return path


def rate(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, got {text!r}")
    return float(text)


def add_training_options(parser: argparse.ArgumentParser, plot: str, default_rate: float) -> None:
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--model", default=model, help="a folder or a hub name; default: %(default)s")
    parser.add_argument("--rate", type=rate, default=default_rate, help="the learning rate; default: %(default)s")
    parser.add_argument("--plot", type=_picture, default=plot, help="default: %(default)s")

"""Reads or makes a knowledge graph: triples of head, relation and tail."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

Triple = tuple[str, str, str]
# What a header calls the head, the relation and the tail.
COLUMN_NAMES = [
    {"head", "subject", "source", "src", "from", "h", "s"},
    {"relation", "relationship", "predicate", "rel", "edge", "type", "label", "r", "p"},
    {"tail", "object", "target", "destination", "dst", "to", "t", "o"},
]


@dataclass
class Graph:
    train: Tensor  # [triples, 3]
    test: Tensor
    entities: int
    relations: int
    left_out: int = 0  # of the training triples, because the test has them too


def parse_line(line: str) -> list[str]:
    fields = [field.strip() for field in next(csv.reader([line], delimiter="\t"))]
    while fields and not fields[-1]:
        fields.pop()
    if fields and (len(fields) != 3 or not all(fields)):
        raise ValueError(f"expected head, relation and tail separated by tabs, got {line.rstrip()[:80]!r}")
    return fields


def header_columns(fields: list[str]) -> list[int] | None:
    """Where the head, the relation and the tail are, if these fields name them."""
    names = [re.sub(r"^#\s*|[ _-](id|name|type|entity|node)$", "", field.lower()) for field in fields]
    columns = [index for known in COLUMN_NAMES for index, name in enumerate(names) if name in known]
    return columns if len(columns) == 3 and all(known.intersection(names) for known in COLUMN_NAMES) else None


def read_triples(path: Path) -> list[Triple]:
    """Skips blank lines and repeated triples, and follows a header. Raises ValueError with the cause and the place."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
    triples: dict[Triple, None] = {}
    head, relation, tail = range(3)
    for number, line in enumerate(lines, start=1):
        try:
            fields = parse_line(line)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        if columns := header_columns(fields):
            head, relation, tail = columns
        elif fields:
            triples[fields[head], fields[relation], fields[tail]] = None
    if not triples:
        raise ValueError(f"{path}: expected at least one triple, got none")
    return list(triples)


def made_up_triples() -> list[Triple]:
    """400 entities in 40 clubs. Each relation links a club's members to those of one other club."""
    generator = torch.Generator().manual_seed(0)
    heads, relations, members = (torch.randint(n, (6000,), generator=generator) for n in (400, 12, 10))
    tails = (heads // 10 + 3 * relations + 1) % 40 * 10 + members
    rows = torch.stack([heads, relations, tails], dim=1).unique(dim=0).tolist()
    return [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in rows]


def build_graph(train: list[Triple], test: list[Triple] | None) -> Graph:
    """Numbers the names, and leaves the test's triples out of training. Without `test`, holds out a twentieth."""
    given, tested = len(train), set(test or [])
    if not (train := [triple for triple in train if triple not in tested]):
        raise ValueError(f"expected training triples that are not in the test, got none among {given}")
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}

    def number(names: dict[str, int], name: str) -> int:
        return names.setdefault(name, len(names))

    numbered = torch.tensor(
        [(number(entities, h), number(relations, r), number(entities, t)) for h, r, t in train + (test or [])]
    )
    held_out = len(test) if test else max(1, len(train) // 20)
    if not test:
        if len(train) < 2:
            raise ValueError("expected at least two triples, one to train on and one to test, got one")
        numbered = numbered[torch.randperm(len(train), generator=torch.Generator().manual_seed(0))]
    return Graph(numbered[:-held_out], numbered[-held_out:], len(entities), len(relations), given - len(train))

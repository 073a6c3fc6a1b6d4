"""Trains a relational GCN for link prediction twice, with segment_matmul and with plain PyTorch, and compares them."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import tilewright
from options import add_device_option, positive
from triples import Graph, build_graph, made_up_triples, read_triples

LAYERS = 2
NEGATIVES = 2048
DROPOUT = 0.15
MESSAGE_SCALE = 0.4
EMBEDDING_RATE = 0.03
LAYER_RATE = 0.005
WEIGHT_DECAY = 0.3


def with_inverses(triples: Tensor, relations: int) -> Tensor:
    """Adds (tail, relation + relations, head) for each triple, so that predicting a head is predicting a tail."""
    inverses = triples.flip(1)
    inverses[:, 1] += relations
    return torch.cat([triples, inverses])


class Edges:
    """The training triples and their inverses, sorted by relation."""

    def __init__(self, graph: Graph) -> None:
        edges = with_inverses(graph.train, graph.relations)
        order = edges[:, 1].argsort(stable=True)
        self.source, relation, self.target = edges[order].T.contiguous()
        self.triple = order % len(graph.train)
        sizes = relation.bincount(minlength=2 * graph.relations)
        self.sizes = sizes.tolist()
        self.ptr = F.pad(sizes.cumsum(0), (1, 0))
        self.inbox = (self.target * 2 * graph.relations + relation).unique(return_inverse=True)[1]

    def weights(self, visible: Tensor) -> Tensor:
        """Each node averages what it receives by each relation, over the triples that are visible."""
        kept = visible[self.triple]
        counts = torch.zeros_like(kept).index_add_(0, self.inbox, kept)
        return (kept / counts[self.inbox].clamp(min=1))[:, None]


Transform = Callable[[Tensor, Edges, Tensor], Tensor]


def with_tilewright(messages: Tensor, edges: Edges, weight: Tensor) -> Tensor:
    return tilewright.segment_matmul(messages, edges.ptr, weight)


def with_pytorch(messages: Tensor, edges: Edges, weight: Tensor) -> Tensor:
    return torch.cat([rows @ matrix for rows, matrix in zip(messages.split(edges.sizes), weight, strict=True)])


class Model(nn.Module):
    """Residual R-GCN layers over entity embeddings, scored by DistMult."""

    def __init__(self, graph: Graph, width: int, transform: Transform) -> None:
        super().__init__()
        self.transform = transform
        self.entities = nn.Parameter(0.1 * torch.randn(graph.entities, width))
        self.relations = nn.Parameter(torch.randn(2 * graph.relations, width))
        self.weights = nn.ParameterList(
            0.3 * width**-0.5 * torch.randn(2 * graph.relations, width, width) for _ in range(LAYERS)
        )

    def forward(self, edges: Edges, visible: Tensor) -> Tensor:
        nodes: Tensor = self.entities
        edge_weights = edges.weights(visible)
        for weight in self.weights:
            messages = self.transform(nodes.index_select(0, edges.source), edges, weight)
            received = torch.zeros_like(nodes).index_add_(0, edges.target, messages * edge_weights)
            nodes = F.dropout(nodes + MESSAGE_SCALE * received.tanh(), DROPOUT, self.training)
        return nodes

    def queries(self, nodes: Tensor, triples: Tensor) -> Tensor:
        """A tail's score is its dot product with the query."""
        return nodes.index_select(0, triples[:, 0]) * self.relations.index_select(0, triples[:, 1])


def train_epoch(model: Model, optimizer: torch.optim.Optimizer, graph: Graph, edges: Edges, batch: int) -> float:
    device, losses = graph.train.device, []
    for chosen in torch.randperm(len(graph.train), device=device).split(batch):
        # The triples to predict are hidden from the graph, as the test's are.
        nodes = model(edges, torch.ones(len(graph.train), device=device).index_fill_(0, chosen, 0))
        triples = with_inverses(graph.train[chosen], graph.relations)
        queries = model.queries(nodes, triples)
        right = (queries * nodes.index_select(0, triples[:, 2])).sum(1)
        wrong = queries @ nodes[torch.randperm(graph.entities, device=device)[:NEGATIVES]].T
        loss = F.softplus(wrong.logsumexp(1) - right).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def filtered_mrr(score: Callable[[Tensor], Tensor], graph: Graph) -> float:
    """Ranks each test head and tail among the entities that no known triple makes right too. Ties count against."""

    def key(triples: Tensor) -> Tensor:
        return triples[:, 0] * 2 * graph.relations + triples[:, 1]

    known = with_inverses(torch.cat([graph.train, graph.test]), graph.relations)
    keys, order = key(known).sort()
    answers, ranks = known[order, 2], []
    for triples in with_inverses(graph.test, graph.relations).split(max(1, 2**24 // graph.entities)):
        scores = score(triples)
        ahead = ~(scores < scores.gather(1, triples[:, 2:]))
        first = torch.searchsorted(keys, key(triples))
        counts = torch.searchsorted(keys, key(triples), right=True) - first
        rows = torch.repeat_interleave(counts)
        places = torch.arange(len(rows), device=rows.device) + (first + counts - counts.cumsum(0))[rows]
        ahead[rows, answers[places]] = False
        ranks.append(1 + ahead.sum(1))
    return torch.cat(ranks).reciprocal().mean().item()


def run(name: str, transform: Transform, graph: Graph, args: argparse.Namespace) -> tuple[float, float]:
    """Returns the filtered MRR, and the median seconds per epoch."""
    torch.manual_seed(0)
    edges = Edges(graph)
    model = Model(graph, args.width, transform).to(graph.train.device)
    groups: list[dict[str, Any]] = [
        {"params": [model.entities, model.relations]},
        {"params": list(model.weights), "lr": LAYER_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, lr=EMBEDDING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    batch = min(4096, max(1, len(graph.train) // 8))
    seconds = []
    for _ in (progress := trange(args.epochs, desc=name, unit="epoch", ascii=True)):
        start = time.perf_counter()
        loss = train_epoch(model, optimizer, graph, edges, batch)
        seconds.append(time.perf_counter() - start)
        schedule.step()
        progress.set_postfix(loss=f"{loss:.3f}")
    with torch.no_grad():
        nodes = model.eval()(edges, torch.ones(len(graph.train), device=graph.train.device))
        mrr = filtered_mrr(lambda triples: model.queries(nodes, triples) @ nodes.T, graph)
    return mrr, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "triples",
        nargs="?",
        type=Path,
        help="head, relation and tail, tab-separated; default: a made-up graph",
    )
    parser.add_argument("--test", type=Path, help="triples to rank; default: a held-out twentieth")
    parser.add_argument("--epochs", type=positive, default=20)
    parser.add_argument("--width", type=positive, default=128)
    add_device_option(parser)
    args = parser.parse_args()
    if args.test and not args.triples:
        parser.error("--test needs a file of training triples too")
    try:
        train = read_triples(args.triples) if args.triples else made_up_triples()
        graph = build_graph(train, read_triples(args.test) if args.test else None)
    except ValueError as error:
        sys.exit(f"error: {error}")
    if graph.left_out:
        print(f"{graph.left_out} test triples are in the training file too, and are left out of training")
    graph.train, graph.test = graph.train.to(args.device), graph.test.to(args.device)
    print(
        f"{graph.entities} entities, {graph.relations} relations, {len(graph.train)} training and "
        f"{len(graph.test)} test triples, on {args.device}",
        flush=True,
    )

    contenders = {"tilewright": with_tilewright, "PyTorch": with_pytorch}
    results = {name: run(name, transform, graph, args) for name, transform in contenders.items()}
    print(f"\n{'':12}{'filtered MRR':>12}{'s per epoch':>14}")
    for name, (mrr, seconds) in results.items():
        print(f"{name:12}{mrr:12.3f}{seconds:14.3f}")
    print(f"speed-up: {results['PyTorch'][1] / results['tilewright'][1]:.2f}x")


if __name__ == "__main__":
    main()

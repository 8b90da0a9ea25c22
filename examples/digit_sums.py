"""Learns to read handwritten digits from the sums of pairs alone.

Run it with `python`, or with `torchrun --standalone --nproc-per-node 2` to shard the pairs.
The images are the UCI optical digits (Alpaydin and Kaynak), which scikit-learn ships.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import fastfuzzy as ff

RULE = """
    forall pair: exists a, b where a + b == total(pair):
        Digit(left(pair), a) & Digit(right(pair), b)
"""
P_SCHEDULE = (1, 2, 4, 6)
TRAINING_IMAGES = 1400
ops = ff.fuzzy_ops
CONJUNCTIONS = {
    "product": ops.AndProd,
    "lukasiewicz": lambda stable: ops.AndLuk(),
    "godel": lambda stable: ops.AndMin(),
}
FORALL_P = {"pmean": 2, "mean": 1, "min": math.inf}


def forall_for(name: str, stable: bool) -> ops.AggregationOperator:
    if name == "geometric":  # its logarithm is a mean over the pairs, which DDP completes
        return ops.AggregGeometricMean(stable)
    library = ff.distributed if dist.is_initialized() else ops
    return library.AggregPMeanError(FORALL_P[name], stable)


def start(device: torch.device) -> tuple[torch.device, int, int]:
    """This process's device, its rank and the number of ranks."""
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not dist.is_torchelastic_launched():
        return device, 0, 1
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device, dist.get_rank(), dist.get_world_size()


def median_milliseconds(step: Callable[[], float]) -> float:
    times = []
    for _ in range(15):
        began = time.perf_counter()
        step()  # reading its result waits for the GPU
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def main(arguments: Sequence[str] | None = None) -> float:
    """Returns the held-out accuracy."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pairs", type=int, default=16384, help="for each step, over all ranks")
    parser.add_argument("--rate", type=float, default=0.01, help="the learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logic", choices=CONJUNCTIONS, default="product")
    parser.add_argument("--forall", choices=[*FORALL_P, "geometric"], default="pmean")
    parser.add_argument("--unstable", action="store_true", help="leave out the epsilon shift")
    parser.add_argument("--compile", action="store_true", help="run the rule in torch.compile")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    has_gpus = torch.cuda.device_count() >= local_ranks
    parser.add_argument("--device", type=torch.device, default="cuda" if has_gpus else "cpu")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.pairs < 1:
        parser.error("--steps and --pairs must be positive")
    if options.device.type == "cuda" and not has_gpus:
        found = torch.cuda.device_count()
        parser.error(f"--device {options.device} needs a GPU for each rank, but torch sees {found}")
    if options.device.type == "cuda" and options.device.index is not None and local_ranks > 1:
        parser.error("ranks cannot share a GPU: pass --device cuda, which gives each its own")
    device, rank, ranks = start(options.device)
    say = print if rank == 0 else lambda *_: None

    torch.manual_seed(options.seed)
    pixels, targets = load_digits(return_X_y=True)
    shuffle = torch.randperm(len(pixels))
    images = torch.tensor(pixels / 16, dtype=torch.float32)[shuffle].to(device)
    labels = torch.tensor(targets)[shuffle].to(device)
    network = nn.Sequential(nn.Linear(64, 128), nn.ELU(), nn.Linear(128, 10), nn.Softmax(-1))
    network.to(device)
    model = nn.parallel.DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.Adam(model.parameters(), lr=options.rate)
    stable = not options.unstable
    exists = ops.AggregPMean(stable=stable)
    theory = ff.Theory(
        [RULE],
        logic=ff.Logic(and_op=CONJUNCTIONS[options.logic](stable)),
        forall=forall_for(options.forall, stable),
        exists=exists,
        aggregator=ops.AggregMean(),
        check=False,  # the truths come from a softmax, so checking would only stall a GPU
    )
    if options.compile:  # the ranks' exchange of their sums stays outside the graph
        theory.compile(fullgraph=not dist.is_initialized())

    def step(p: float) -> float:
        pairs = torch.randint(TRAINING_IMAGES, (2, options.pairs))
        left, right = pairs[:, rank::ranks].to(device)
        # The network reads each image once, however many pairs it stands in.
        digit, exists.p = model(images[:TRAINING_IMAGES]), float(p)
        result = theory(Digit=digit, left=left, right=right, total=labels[left] + labels[right])
        optimizer.zero_grad()
        (-result.value.log() if options.forall == "geometric" else result.loss).backward()
        optimizer.step()
        return float(result)

    @torch.no_grad()
    def accuracy() -> float:
        guesses = network(images[TRAINING_IMAGES:]).argmax(-1)
        return (guesses == labels[TRAINING_IMAGES:]).float().mean().item()

    backend = ff.backend_for(images)
    say(f"Back end: {backend} on {device}; {options.pairs:,} pairs a step; ranks: {ranks}")
    for number in range(options.steps):
        p = P_SCHEDULE[number * len(P_SCHEDULE) // options.steps]
        truth = step(p)
        if (number + 1) % max(1, options.steps // 12) == 0:
            say(
                f"step {number + 1:4}  p = {p}  satisfaction {truth:.4f}  held out {accuracy():.1%}"
            )
    reached = accuracy()
    say(f"Held-out accuracy: {reached:.1%}")

    fused = median_milliseconds(lambda: step(p))
    with ff.use_backend("reference"):
        plain = median_milliseconds(lambda: step(p))
    say(f"Step time: {fused:.1f} ms on {backend}, {plain:.1f} ms on the reference")
    if dist.is_initialized():
        model = network  # torch can deadlock if DDP outlives its process group
        dist.destroy_process_group()
    return reached


if __name__ == "__main__":
    main()

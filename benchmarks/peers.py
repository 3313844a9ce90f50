"""Sparse layers in fp32 beside the quickest dense layer and every sparse peer: forward and all gradients.

python benchmarks/peers.py [--threads 1 2]    times them, prints the tables, draws docs/speed.png (`make bench`)
python benchmarks/peers.py --redraw           the tables and the plot, from the saved timings
python benchmarks/peers.py --smoke            tiny layers, to see that everything runs
"""

import argparse
import copy
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

import baseline
import torch
from harness import machine_line
from layer_work import BLOCKS, FORMATS, forward_backward, output_and_gradients
from peer_layers import Contender, conv_contenders, linear_contenders
from peer_report import draw, tables
from peer_results import CANDIDATE, Case, Results, Timing
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from regrow import SparseConv2d, SparseLinear

ROOT = Path(__file__).parents[1]
SHAPES = [(768, 3072), (768, 768), (1024, 3072), (4096, 1024)]  # two layers of BERT-base, and two of GPT-2-medium
MOST_TURNS = 20

Work = dict[Contender, Callable[[], object]]
Winners = dict[object, baseline.Way]


def sweeps(shrink: int) -> dict[str, list[Case]]:
    """One axis at a time around a base case, with every size divided by `shrink`."""
    shapes = [(inputs // shrink, outputs // shrink) for inputs, outputs in SHAPES]
    base = Case(*shapes[0], rows=1024 // shrink, density=0.1, blocks=tuple(BLOCKS))
    sparse = [0.01, 0.02, 0.05, 0.1, 0.2]
    return {
        "shape": [base._replace(inputs=i, outputs=o, density=density) for density in sparse for i, o in shapes],
        "density": [base._replace(density=density) for density in (*sparse, 0.5, 1.0)],
        "block": [base._replace(blocks=(block,)) for block in BLOCKS],
        "rows": [base._replace(rows=rows) for rows in (1, 8, 64, 4096 // shrink)],
        "conv": [Case(256 // shrink, 256 // shrink, rows=32, density=0.1, blocks=(1, 16), side=14)],
    }


def pruned_layer(case: Case, block: int) -> nn.Linear | nn.Conv2d:
    """A dense layer that is zero outside a random pattern, and nowhere inside it."""
    sizes = case.inputs, case.outputs
    if case.side:
        dense, sparse = nn.Conv2d(*sizes, 3, padding=1), SparseConv2d(*sizes, 3, density=case.density, block=block)
    else:
        dense, sparse = nn.Linear(*sizes), SparseLinear(*sizes, case.density, block=block)
    with torch.no_grad():
        dense.weight.masked_fill_(dense.weight == 0, 0.01).mul_(sparse.mask())
    return dense


def check_agreement(layer: nn.Module, x: Tensor, grad: Tensor, mask: Tensor, dense: tuple[Tensor, ...]) -> None:
    """Compare the output and all three gradients with those of the dense layer."""
    y, dx, dw, db = output_and_gradients(layer, x, grad)
    dense_y, dense_dx, dense_dw, dense_db = dense
    weights = next(layer.parameters())
    if isinstance(layer, SparseLinear | SparseConv2d):
        (dense_dw,) = torch.autograd.grad(layer.dense_weight(), weights, dense_dw)
    else:  # the peers keep their weights row by row, some with zeros between them
        dw, dense_dw = dw.values() if dw.is_sparse_csr else dw[weights != 0], dense_dw[mask]
    pairs = {"output": (y, dense_y), "input": (dx, dense_dx), "weight": (dw, dense_dw), "bias": (db, dense_db)}
    for name, (got, expected) in pairs.items():
        if got.shape != expected.shape or not (got - expected).abs().max() <= 1e-4 * expected.abs().max():
            raise ArithmeticError(f"its {name if name == 'output' else f'{name} gradient'} differs from dense")


def input_and_gradient(case: Case) -> tuple[Tensor, Tensor]:
    image = (case.side, case.side) if case.side else ()
    return torch.randn(case.rows, case.inputs, *image), torch.randn(case.rows, case.outputs, *image)


def in_format(name: str, dense: nn.Module, x: Tensor, grad: Tensor) -> tuple[nn.Module, Tensor, Tensor]:
    """Any name that is not one of FORMATS leaves them as they are."""
    if form := FORMATS.get(name):
        dense, x, grad = (each.to(memory_format=form) for each in (copy.deepcopy(dense), x.detach(), grad))
    return dense, x.requires_grad_(), grad


def prepare(case: Case) -> tuple[Work, dict[Contender, str]]:
    """The work of each contender that agrees with dense, warmed up, and what is wrong with each of the others."""
    x, grad = input_and_gradient(case)
    pruned = {block: pruned_layer(case, block) for block in case.blocks}
    expected = {block: output_and_gradients(dense, x.requires_grad_(), grad) for block, dense in pruned.items()}
    work, faults = {}, {}
    for contender in (conv_contenders if case.side else linear_contenders)(case.blocks):
        dense, own_x, own_grad = in_format(contender.way, pruned[contender.block], x, grad)
        try:
            layer = contender.build(dense)
            check_agreement(layer, own_x, own_grad, dense.weight != 0, expected[contender.block])
        except Exception as error:
            if contender.library == "regrow":
                raise
            reason = str(error).partition("\n")[0] or type(error).__name__
            faults[contender] = f"not installed ({reason})" if isinstance(error, ImportError) else reason
        else:
            work[contender] = forward_backward(layer, own_x, own_grad)
    return work, faults


def prepare_dense(case: Case, winners: Winners, args: argparse.Namespace) -> tuple[Work, list[Timing]]:
    """The quickest dense layer's work in each format, warmed up, and the candidates' timings if their shape is new."""
    work, trials, threads, block = {}, [], torch.get_num_threads(), case.blocks[0]
    for form in FORMATS if case.side else [""]:
        dense, x, grad = in_format(form, pruned_layer(case, block), *input_and_gradient(case))
        key = case.shape, case.rows, threads, form
        if key not in winners:
            contest = baseline.contest_of_layer(dense, x, grad, args)
            winners[key] = contest.winner
            for way in (*contest.seconds, *contest.faults):
                outcome = contest.seconds.get(way, []), contest.faults.get(way, "")
                trials.append(Timing(case, threads, CANDIDATE, block, f"{form} {way}".strip(), *outcome))
        contender = Contender("dense", block, winners[key].apply, f"{form} {winners[key]}".strip())
        work[contender] = partial(baseline.work_on(x, grad), contender.build(dense))
        work[contender]()
    return work, trials


def take_turns(work: Work, budget: float) -> dict[Contender, list[float]]:
    """Seconds of each call. A contender leaves once it has spent `budget`, but only a very slow one after one turn."""
    samples: dict[Contender, list[float]] = {contender: [] for contender in work}
    for turn in range(MOST_TURNS):
        for contender, run in work.items():
            longer = turn == 1 or contender.library == "dense"  # every ratio rests on dense
            if sum(samples[contender]) < budget * (4 if longer else 1):
                start = time.perf_counter()
                run()
                samples[contender].append(time.perf_counter() - start)
    return samples


def use_threads(threads: int) -> None:
    torch.set_num_threads(threads)
    threadpool_limits(threads, "openmp")  # sparselab brings its own OpenMP runtime, which PyTorch does not reach


def measure(case: Case, winners: Winners, budget: float, args: argparse.Namespace) -> Iterator[Timing]:
    use_threads(max(args.threads))
    work, faults = prepare(case)
    for threads in args.threads:
        use_threads(threads)
        dense, trials = prepare_dense(case, winners, args)
        samples = take_turns(dense | work, budget)
        for each in (*samples, *faults):
            yield Timing(case, threads, each.library, each.block, each.way, samples.get(each, []), faults.get(each, ""))
        yield from trials


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not installed"


def run(args: argparse.Namespace, shrink: int) -> Results:
    warnings.filterwarnings("ignore", "Sparse (.* tensor support is in beta|invariant checks)")
    torch.manual_seed(0)
    planned = sweeps(shrink)
    cases = dict.fromkeys(case for sweep in planned.values() for case in sweep)
    timings, winners, start = [], {}, time.perf_counter()
    for done, case in enumerate(cases, 1):
        timings += measure(case, winners, args.budget / shrink**2, args)
        print(f"{done}/{len(cases)} after {time.perf_counter() - start:.0f} s: {case}", file=sys.stderr)
    return Results(", ".join([machine_line(), version("sparseprop"), version("sparselab")]), planned, timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="the plot shows the first")
    parser.add_argument("--budget", type=float, default=0.2, help="seconds of turns for each contender in each case")
    parser.add_argument("--timings", type=Path, help="default: build/peers.json")
    parser.add_argument("--plot", type=Path, help="default: docs/speed.png")
    parser.add_argument("--redraw", action="store_true")
    parser.add_argument("--smoke", action="store_true", help="writes build/smoke.json and build/smoke.png")
    baseline.add_arguments(parser, precision=False)
    args = parser.parse_args()
    if not args.budget > 0:
        parser.error("--budget must be above 0")
    timings = args.timings or ROOT / ("build/smoke.json" if args.smoke else "build/peers.json")
    plot = args.plot or ROOT / ("build/smoke.png" if args.smoke else "docs/speed.png")

    if not args.redraw:
        run(args, shrink=16 if args.smoke else 1).save(timings)
    try:
        results = Results.load(timings)
    except (OSError, ValueError):
        parser.error(f"{timings} holds no timings of this benchmark; run it without --redraw first")
    print("\n\n".join(tables(results)))
    draw(results, plot)


if __name__ == "__main__":
    main()

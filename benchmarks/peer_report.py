"""The tables and the plot of benchmarks/peers.py."""

import io
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness import markdown_table
from matplotlib.figure import Figure
from peer_results import CANDIDATE, PEERS, SPARSE_PEERS, Case, Results
from PIL import Image

Column = tuple[str, int | None]  # a library, and regrow's block
Groups = dict[object, list[Case]]  # for each line of a table, the cases that it is the mean of

STYLES = {  # colours that stay apart for colour-blind readers
    "masked dense": ("#777777", "x"),
    "torch CSR": ("#e69f00", "s"),
    "torch BSR": ("#cc79a7", "D"),
    "SparseProp": ("#d55e00", "^"),
    "sparselab": ("#009e73", "v"),
}


def columns(blocks: Iterable[int | None]) -> list[Column]:
    return [*(("regrow", block) for block in blocks), *((peer, None) for peer in PEERS)]


def heading(column: Column) -> str:
    library, block = column
    return f"block {block}" if block else library


def counted(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def mean_cell(ratios: Sequence[float | None]) -> str:
    if None in ratios:
        return "n/a"
    mean = statistics.geometric_mean(ratios)
    return f"{mean:.2f}x" if mean < 10 else f"{mean:.1f}x"


def grouped(cases: Iterable[Case], field: str) -> Groups:
    groups = defaultdict(list)
    for case in cases:
        groups[getattr(case, field)].append(case)
    return groups


def over_dense(results: Results, axis: str, groups: Groups, blocks: Iterable[int | None]) -> str:
    shown = columns(blocks)
    lines = [
        [threads, label, *(mean_cell([results.speedup(case, threads, *each) for case in cases]) for each in shown)]
        for threads, (label, cases) in itertools.product(results.thread_counts, groups.items())
    ]
    return markdown_table(["threads", axis, *map(heading, shown)], lines)


def over_fastest_peer(results: Results, groups: Groups, blocks: Sequence[int]) -> str:
    lines = []
    for threads, (density, cases) in itertools.product(results.thread_counts, groups.items()):
        leads = [[results.lead(case, threads, block, SPARSE_PEERS) for case in cases] for block in blocks]
        rivals = sorted({lead[1] for column in leads for lead in column if lead})
        cells = (mean_cell([lead and lead[0] for lead in column]) for column in leads)
        lines.append([threads, density, *cells, ", ".join(rivals)])
    return markdown_table(["threads", "density", *(f"block {block}" for block in blocks), "fastest peers"], lines)


def curve(results: Results, threads: int, column: Column) -> list[tuple[float, float]]:
    """Speed-up over dense against density."""
    points = ((case.density, results.speedup(case, threads, *column)) for case in results.sweeps["density"])
    return [(density, ratio) for density, ratio in points if ratio]


def break_even(points: list[tuple[float, float]]) -> str:
    """The density at which a curve first falls below dense, interpolated on log axes."""
    if not points:
        return "n/a"
    if points[0][1] < 1:
        return f"under {points[0][0]:g}"
    for (left, above), (right, below) in itertools.pairwise(points):
        if below < 1:
            return f"{left * (right / left) ** (math.log(above) / math.log(above / below)):.2f}"
    return f"ahead at {points[-1][0]:g}"


def break_evens(results: Results, blocks: Sequence[int]) -> str:
    shown = columns(blocks)
    lines = [
        [threads, *(break_even(curve(results, threads, each)) for each in shown)] for threads in results.thread_counts
    ]
    return markdown_table(["threads", *map(heading, shown)], lines)


def shares_of_peak(results: Results, groups: Groups, blocks: Sequence[int]) -> str:
    shown = [*(("regrow", block) for block in blocks), ("dense", None)]
    lines = []
    for threads, (density, cases) in itertools.product(results.thread_counts, groups.items()):
        rates = (statistics.geometric_mean(results.rate(case, threads, *each) for case in cases) for each in shown)
        lines.append([threads, density, *(f"{rate / results.peak(threads):.0%}" for rate in rates)])
    return markdown_table(["threads", "density", *map(heading, shown)], lines)


def losses(results: Results) -> str:
    lines = []
    for threads, case in itertools.product(results.thread_counts, dict.fromkeys(each.case for each in results.timings)):
        leads = {block: results.lead(case, threads, block, ["dense", *PEERS]) for block in case.blocks}
        lost = [f"block {block}: {ratio:.2f}x {rival}" for block, (ratio, rival) in leads.items() if ratio < 1]
        if lost:
            lines.append([threads, case, "; ".join(lost)])
    return markdown_table(["threads", "case", "regrow's speed"], lines) if lines else "In none of these cases."


def candidates(results: Results) -> str:
    trials = defaultdict(list)
    for each in results.timings:
        if each.library == CANDIDATE and each.seconds:
            trials[each.threads, each.case.shape, each.case.rows].append((min(each.seconds), each.way))
    lines = [
        [*key, min(found)[1], "; ".join(f"{way}: {seconds * 1e3:.2f}" for seconds, way in sorted(found))]
        for key, found in trials.items()
    ]
    return markdown_table(["threads", "features", "rows", "winner", "each candidate, ms"], lines)


def faults(results: Results) -> str:
    cases = defaultdict(dict)
    for each in results.timings:
        if each.fault:
            cases[f"{each.library} ({each.way})" if each.way else each.library, each.fault][each.case] = None
    lines = [[*key, next(iter(found)) if len(found) == 1 else f"{len(found)} cases"] for key, found in cases.items()]
    return markdown_table(["peer", "why", "where"], lines) if lines else "Every peer did every case."


def tables(results: Results) -> Iterator[str]:
    """The report, in Markdown paragraphs."""
    sweeps = results.sweeps
    by_density = grouped(sweeps["shape"], "density")
    base, (conv,) = sweeps["block"][0], sweeps["conv"]
    blocks, shapes = sweeps["shape"][0].blocks, by_density[base.density]
    yield results.machine
    yield (
        "Forward and all gradients through autograd. Dense is the quickest of its candidates, and all else is in fp32. "
        "Each time is the fastest turn of a library's fastest way; "
        f"slow ones get fewer turns. Unless a table says otherwise: {base}. `block` columns are regrow. "
        f"BSR has a pattern of block {blocks[-1]}, and the other peers one of block {blocks[0]}. PyTorch has no "
        "backward pass for BSR on the CPU, so it is given one: a transposed BSR product and `sampled_addmm`."
    )
    yield f"### Speed-up over dense\n\nGeometric mean over {', '.join(case.shape for case in shapes)}."
    yield over_dense(results, "density", by_density, blocks)
    yield f"### Speed-up over the fastest sparse peer\n\nThe same mean. BSR counts at block {blocks[-1]} only."
    yield over_fastest_peer(results, by_density, blocks)
    yield "### Over dense, by shape"
    yield over_dense(results, "features", grouped(shapes, "shape"), blocks)
    yield "### Over dense, by block\n\nHere every library has the same pattern."
    yield over_dense(results, "block", {case.blocks[0]: [case] for case in sweeps["block"]}, [None])
    yield "### Over dense, by rows"
    yield over_dense(results, "rows", grouped(sweeps["rows"], "rows"), blocks)
    yield "### Over dense, at high densities"
    denser = (case for case in sweeps["density"] if case.density not in by_density)
    yield over_dense(results, "density", grouped(denser, "density"), blocks)
    yield f"### Convolution\n\nOver dense in its faster memory format, at batch {conv.rows}."
    yield over_dense(results, "channels", grouped([conv], "shape"), conv.blocks)
    densities = ", ".join(f"{case.density:g}" for case in sweeps["density"])
    yield f"### Break-even densities\n\nWhere a library falls behind dense, interpolated between {densities}."
    yield break_evens(results, blocks)
    peaks = ", ".join(f"{results.peak(count) / 1e9:.0f} GFLOP/s on {counted(count)}" for count in results.thread_counts)
    yield (
        "### Share of peak arithmetic\n\nSix operations for each non-zero and row, over the best rate that a dense "
        f"fp32 layer reached: {peaks}. The processor's own peak is higher. Geometric mean over the shapes."
    )
    yield shares_of_peak(results, by_density, blocks)
    yield "### The dense candidates"
    yield candidates(results)
    yield "### Where regrow loses"
    yield losses(results)
    yield "### Not timed"
    yield faults(results)


def draw(results: Results, path: Path) -> None:
    threads, cases = results.thread_counts[0], results.sweeps["density"]
    base = cases[0]
    first, last = base.blocks[0], base.blocks[-1]
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "yscale": "log"})
    for block, colour in (last, "#003f7f"), (first, "#2f8fe0"):
        points = zip(*curve(results, threads, ("regrow", block)), strict=True)
        axes.plot(*points, color=colour, marker="o", linewidth=2.8, label=f"regrow, block {block}", zorder=3)
    for peer, (colour, marker) in STYLES.items():
        points = curve(results, threads, (peer, None))
        label = (f"{peer}, block {last}" if peer == "torch BSR" else peer) + ("" if points else " (not run)")
        axes.plot([x for x, _ in points], [y for _, y in points], color=colour, marker=marker, ms=4, label=label)
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="dense")

    low, high = axes.get_ylim()
    ticks = [tick for power in range(-3, 3) for digit in (1, 2, 5) if low <= (tick := digit * 10.0**power) <= high]
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xticks([case.density for case in cases], [f"{case.density:g}" for case in cases])
    axes.minorticks_off()
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="density", ylabel="speed-up over the quickest dense layer")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    work = f"Forward and backward: {base.shape} features, {base.rows} rows, sparse layers in fp32"
    processor = results.machine.partition(",")[0]
    axes.set_title(f"{work}\n{processor}, {counted(threads)}", loc="left", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(drawn := io.BytesIO(), dpi=130)
    Image.open(drawn).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)  # smaller

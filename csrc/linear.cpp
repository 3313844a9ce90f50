// A sparse linear layer, forward or backward: how the work is cut up, ordered for the caches and shared among threads.
#include "by_row.h"
#include "cell.h"
#include "runtime.h"
#include "slots.h"

namespace regrow {
namespace {

struct Range {
    int64_t begin, end;
};

Range share(int64_t count, int64_t parts, int64_t part) { return {count * part / parts, count * (part + 1) / parts}; }

template <class T>
Patch<T> patch(T* matrix, int64_t width, int64_t row, int64_t rows, Range columns) {
    return {matrix + row * width + columns.begin, width, rows, columns.end - columns.begin};
}

int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

void zero(void* start, int64_t floats) { __builtin_memset(start, 0, floats * sizeof(float)); }

// Where a cell starts among the floats of all the slots.
int64_t start_of(const Index& index, int64_t cell) { return index.cells[cell].slot * index.block * index.block; }

// The features of one run of bands. Their sums and partners stay in the second-level cache while the panels go by.
constexpr int64_t kRunFeatures = (192 << 10) / (kTileRows * sizeof(float));

// Some tiles of rows against some bands of targets.
struct Task {
    Range tiles, bands;
    const float* weights;
    float *dots, *totals;  // of this range of tiles; only the task with the first band adds to `totals`
};

template <class T>
void sweep(const Index& index, const Operands& op, const Task& task) {
    const Range bands = task.bands;
    const int64_t run_bands = min(kRunFeatures / index.band, bands.end - bands.begin);
    // Packed panels are kept if another run will need them. Otherwise each is packed over the last, which is still
    // cached.
    const int64_t kept = run_bands < bands.end - bands.begin ? index.panels : 1;
    const int64_t run_features = run_bands * index.band, panel_features = index.panel + 1;
    Vec* const sums =
        reinterpret_cast<Vec*>(scratch(Scratch::local, (2 * run_features + kept * panel_features) * kTileRows));
    Vec* const partners = sums + run_features * kVectors;
    Vec* const panels = partners + run_features * kVectors;
    if (op.product) zero(sums, run_features * kTileRows);

    for (int64_t tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
        const int64_t row = tile * kTileRows, rows = min(kTileRows, op.rows - row);
        const int64_t vectors = rows > 2 * kWidth ? kVectors : ceil_div(rows, kWidth);
        const Kernel kernel = kernel_for(index, vectors, op.product, op.dots);
        for (int64_t first = bands.begin; first < bands.end; first += run_bands) {
            const int64_t last = min(first + run_bands, bands.end);
            const Range run{first * index.band, min(last * index.band, index.targets)};
            if (op.dots) {
                const auto from = patch(static_cast<const T*>(op.partner), index.targets, row, rows, run);
                by_quads(index.block) ? pack<true>(from, partners, vectors) : pack<false>(from, partners, vectors);
            }
            for (int64_t p = 0; p < index.panels; ++p) {
                Vec* const panel = panels + p % kept * panel_features * vectors;
                if (first == bands.begin) {
                    const Range columns{p * index.panel, min((p + 1) * index.panel, index.sources)};
                    pack<false>(patch(static_cast<const T*>(op.source), index.sources, row, rows, columns), panel,
                                vectors);
                    zero(panel + index.panel * vectors, vectors * kWidth);
                    if (op.totals && first == 0)
                        add_totals(panel, vectors, columns.end - columns.begin, task.totals + columns.begin);
                }
                for (int64_t band = first; kernel && band < last; ++band) {
                    const int64_t c = band * index.panels + p, at = (band - first) * index.band * vectors;
                    kernel({index.segments + index.cells[c].segment, index.segments + index.cells[c + 1].segment,
                            index.offsets + index.cells[c].slot, panel,
                            task.weights + (op.product ? start_of(index, c) : 0), sums + at, partners + at,
                            task.dots + (op.dots ? start_of(index, c) : 0)});
                }
            }
            if (op.product) {
                const T* const bias = op.bias ? static_cast<const T*>(op.bias) + run.begin : nullptr;
                unpack(sums, vectors, bias, patch(static_cast<T*>(op.product), index.targets, row, rows, run));
            }
        }
    }
}

// In the order of `values`, so that each thread goes through its own stretch of them once.
template <class Visit>
void for_each_cell(const Index& index, int threads, Visit visit) {
    parallel_for(threads, threads, [&](int64_t thread) {
        const Range cells = share(index.bands * index.panels, threads, thread);
        for (int64_t i = cells.begin; i < cells.end; ++i)
            visit(index.transposed ? i % index.bands * index.panels + i / index.bands : i);
    });
}

// Add to the first of `groups` arrays, `size` apart, the others in order.
void add_groups(float* sums, int64_t groups, int64_t size, Range range) {
    for (int64_t group = 1; group < groups; ++group) {
        for (int64_t i = range.begin; i < range.end; ++i) sums[i] += sums[group * size + i];
    }
}

template <class T>
void tiled(const Index& index, const Operands& op, int threads) {
    // A sum over rows is taken in groups of tiles, which are then added in order. The groups follow from the rows
    // alone, and nothing else is summed across tasks, so the bits do not depend on the threads.
    const int64_t tiles = ceil_div(op.rows, kTileRows);
    const int64_t groups = max(1, op.dots || op.totals ? min(op.rows / 512, 8) : min(tiles, threads));
    const int64_t parts = min(index.bands, threads / gcd(groups, threads));

    const int64_t size = round_up(start_of(index, index.bands * index.panels), kWidth);
    const int64_t weights_size = op.product ? size : 0, dots_size = op.dots ? size : 0;
    const int64_t totals_size = op.totals ? round_up(index.sources, kWidth) : 0;
    float* const weights = scratch(Scratch::shared, weights_size + groups * (dots_size + totals_size));
    float* const dots = weights + weights_size;
    float* const totals = dots + groups * dots_size;

    if (op.product)
        for_each_cell(index, threads,
                      [&](int64_t cell) { gather(index, cell, static_cast<const T*>(op.values), weights); });
    zero(totals, groups * totals_size);
    parallel_for(groups * parts, threads, [&](int64_t i) {
        const int64_t group = i / parts, part = i % parts;
        const Task task{share(tiles, groups, group), share(index.bands, parts, part), weights, dots + group * dots_size,
                        totals + group * totals_size};
        const int64_t begin = start_of(index, task.bands.begin * index.panels),
                      end = start_of(index, task.bands.end * index.panels);
        if (op.dots) zero(task.dots + begin, end - begin);
        sweep<T>(index, op, task);
    });
    if (op.dots) {
        for_each_cell(index, threads, [&](int64_t cell) {
            add_groups(dots, groups, dots_size, {start_of(index, cell), start_of(index, cell + 1)});
            scatter(index, cell, dots, static_cast<T*>(op.dots));
        });
    }
    if (op.totals) {
        add_groups(totals, groups, totals_size, {0, index.sources});
        convert(totals, index.sources, static_cast<T*>(op.totals));
    }
}

void any_tiled(const Index& index, const Operands& op, int threads) {
    with_type(op.dtype, [&](auto type) { tiled<decltype(type)>(index, op, threads); });
}

void any_by_row(const Pattern& pattern, const Operands& op, int threads) {
    with_block(pattern.block, [&](auto block) { by_row<decltype(block)::value>(pattern, op, threads); });
}

}  // namespace

const Variant REGROW_VARIANT = {kTileRows * sizeof(float), any_tiled, any_by_row};

}  // namespace regrow

// A product with a sparse matrix, and its gradients: how the work is cut up, ordered for the caches and shared among
// threads.
#pragma once

#include "cell.h"
#include "groups.h"
#include "rows.h"
#include "runtime.h"
#include "slots.h"

namespace regrow {
namespace {

constexpr int64_t kBundle = 4;        // the most tiles that go through a cell together
constexpr int64_t kBundleRows = 128;  // the most rows, unless the bundle is the only one
constexpr int64_t kLightRows = 64;    // the most that are one bundle however few the weights
static_assert(kLightRows <= kBundle * kTileRows);

// The bands go by in runs. One side of the product stays in the second-level cache while the other passes: all the
// sources if they fit, and otherwise the sums of a long run.
constexpr int64_t kStayingBytes = 256 << 10, kPassingBytes = 64 << 10;

// One call.
struct Job {
    const Index& index;
    const Operands& op;
    int64_t channels, period;  // as in Slots

    Slots slots(int64_t cell) const { return {index, cell, channels, period}; }

    // Where a cell starts among the floats of all the slots.
    int64_t start_of(int64_t cell) const { return index.cells[cell].slot * index.piece * index.piece; }

    // Where the weights outweigh the tiles, several tiles share each trip to them.
    bool heavy() const { return start_of(index.bands * index.panels) > index.targets * index.sources / 3; }

    bool one_bundle() const { return 0 < op.rows && op.rows <= (heavy() ? kBundle * kTileRows : kLightRows); }
};

// One group of rows against some bands of targets.
struct Task {
    int64_t group;
    Range bands;
    // Null if the group is one bundle. Each cell then goes to and from `values` by itself, without leaving the cache.
    float *weights, *dots;
    float* totals;  // of this group; only the task with the first band adds to them
};

// Where the rows of the Operands' arrays of the same names lie.
struct Sides {
    const Rows &source, &partner, &product;
};

class Sweep {
public:
    Sweep(const Job& job, const Task& task, Sides sides, Range rows)
        : job_(job), index_(job.index), op_(job.op), task_(task), sides_(sides), rows_(rows) {
        const int64_t most_tiles = !task.weights ? kBundle : job.heavy() ? min(kBundle, kBundleRows / kTileRows) : 1;
        bundle_ = min(most_tiles, ceil_div(rows.size(), kTileRows));
        const int64_t feature_bytes = bundle_ * kTileRows * sizeof(float);
        const int64_t run_bytes = index_.sources * feature_bytes <= kStayingBytes ? kPassingBytes : kStayingBytes;
        const int64_t runs = ceil_div(task.bands.size(), max(1, run_bytes / (feature_bytes * kBand)));
        run_bands_ = ceil_div(task.bands.size(), runs);
        // Packed panels are kept if another run will need them. Otherwise each is packed over the last.
        kept_ = run_bands_ < task.bands.size() ? index_.panels : 1;
        run_size_ = run_bands_ * kBand * kVectors;
        panel_size_ = (index_.panel + 1) * kVectors;
        const int64_t cell_size = task.weights ? 0 : ceil_div(index_.most_slots * index_.piece * index_.piece, kWidth);
        const int64_t size = bundle_ * (2 * run_size_ + kept_ * panel_size_) + cell_size;
        sums_ = reinterpret_cast<Vec*>(scratch(Scratch::local, (size + cell_size) * kWidth));
        partners_ = sums_ + bundle_ * run_size_;
        panels_ = partners_ + bundle_ * run_size_;
        cell_weights_ = reinterpret_cast<float*>(sums_ + size - cell_size);
        cell_dots_ = reinterpret_cast<float*>(sums_ + size);
    }

    void run() {
        for (int64_t row = rows_.begin; row < rows_.end;) {
            for (count_ = 0; count_ < bundle_ && row < rows_.end; row += kTileRows) {
                tiles_[count_] = tile_at(row, rows_.end);
                kernels_[count_] = kernel_for(index_, tiles_[count_], op_.product, op_.dots);
                ++count_;
            }
            for (int64_t first = task_.bands.begin; first < task_.bands.end; first += run_bands_)
                run_bands({first, min(first + run_bands_, task_.bands.end)});
        }
    }

private:
    void run_bands(Range bands) {
        const Range targets = targets_of(bands.begin);
        for (int64_t t = 0; op_.dots && t < count_; ++t) {
            Vec* const to = partners_ + t * run_size_;
            zero_padding(tiles_[t], targets, to);
            const int depth = partner_depth(index_.piece);
            depth < kWidth ? sides_.partner.pack_shallow(tiles_[t], depth, targets, to)
                           : sides_.partner.pack(tiles_[t], targets, to);
        }
        for (int64_t p = 0; p < index_.panels; ++p) {
            Vec* const panel = panels_ + p % kept_ * bundle_ * panel_size_;
            for (int64_t t = 0; bands.begin == task_.bands.begin && t < count_; ++t)
                pack_panel(tiles_[t], p, panel + t * panel_size_);
            Region regions[4];
            list_next_regions(bands, p, regions);
            Lookahead lookahead(regions, fetches(bands, p));
            for (int64_t band = bands.begin; (op_.product || op_.dots) && band < bands.end; ++band)
                run_cell(band * index_.panels + p, panel, (band - bands.begin) * kBand, lookahead);
        }
        for (int64_t t = 0; op_.product && t < count_; ++t)
            sides_.product.unpack(tiles_[t], targets, sums_ + t * run_size_);
    }

    Range sources_of(int64_t p) const { return {p * index_.panel, min((p + 1) * index_.panel, index_.sources)}; }

    // Of the run that starts at this band.
    Range targets_of(int64_t band) const {
        return {band * kBand, min(min(band + run_bands_, task_.bands.end) * kBand, index_.targets)};
    }

    // What is written and packed between this panel's cells and the next one's, and then an empty Region.
    void list_next_regions(Range bands, int64_t p, Region* list) const {
        const auto add = [&](Region region) { *list = region, list += region.count > 0; };
        const bool last_run = bands.end == task_.bands.end;
        const Range rows{tiles_[0].first, min(tiles_[0].first + count_ * kTileRows, rows_.end)};
        const Range next_rows = last_run ? Range{rows.end, min(rows.end + bundle_ * kTileRows, rows_.end)} : rows;
        if (p + 1 == index_.panels) {
            if (op_.product) add(sides_.product.region(rows, targets_of(bands.begin)));
            if (op_.dots) add(sides_.partner.region(next_rows, targets_of(last_run ? task_.bands.begin : bands.end)));
            if (last_run) add(sides_.source.region(next_rows, sources_of(0)));
        } else if (bands.begin == task_.bands.begin) {
            add(sides_.source.region(rows, sources_of(p + 1)));
        }
        *list = {};
    }

    // About how many steps the kernels will take on a Lookahead in these cells.
    int64_t fetches(Range bands, int64_t p) const {
        int64_t count = 0;
        for (int64_t band = bands.begin; band < bands.end; ++band) {
            const int64_t cell = band * index_.panels + p;
            count += index_.piece == 1
                         ? (index_.cells[cell + 1].segment - index_.cells[cell].segment) * kSegmentFetches
                         : job_.slots(cell).floats() * kVectors * (!!op_.product + !!op_.dots) / kFetchEvery;
        }
        return count * count_;
    }

    void pack_panel(Tile tile, int64_t p, Vec* panel) const {
        const Range sources = sources_of(p);
        sides_.source.pack(tile, sources, panel);
        zero_padding(tile, sources, panel);
        zero(panel + index_.panel * tile.vectors, tile.vectors * kWidth);  // the source of the slots that are padding
        if (op_.totals && task_.bands.begin == 0)
            add_totals(panel, tile.vectors, sources.size(), task_.totals + sources.begin);
    }

    // `target` is the cell's first, from the start of the run.
    void run_cell(int64_t cell, const Vec* panel, int64_t target, Lookahead& lookahead) const {
        const Slots slots = job_.slots(cell);
        const bool fresh = cell % index_.panels == 0;
        if (!slots.count() && !fresh) return;
        const bool alone = !task_.weights;
        float* const weights = alone || !op_.product ? cell_weights_ : task_.weights + job_.start_of(cell);
        float* const dots = alone || !op_.dots ? cell_dots_ : task_.dots + job_.start_of(cell);
        if (alone && op_.product) gather(slots, op_.dtype, op_.values, weights);
        if (alone && op_.dots) zero(dots, slots.floats());
        for (int64_t t = 0; t < count_; ++t) {
            const int64_t at = t * run_size_ + target * tiles_[t].vectors;
            kernels_[t]({index_.segments + index_.cells[cell].segment, index_.segments + index_.cells[cell + 1].segment,
                         index_.offsets + slots.first(), panel + t * panel_size_, weights, sums_ + at, fresh,
                         partners_ + at, dots, tiles_[t].rows, &lookahead});
        }
        if (alone && op_.dots) scatter(slots, dots, op_.dtype, op_.dots);
    }

    // The features past the matrix's edge that a kernel may touch.
    void zero_padding(Tile tile, Range features, Vec* packed) const {
        const int64_t unit = index_.filled ? kBand : max(index_.pattern->block, kMaxPiece);
        zero(packed + features.size() * tile.vectors,
             (round_up(features.size(), unit) - features.size()) * tile.vectors * kWidth);
    }

    const Job& job_;
    const Index& index_;
    const Operands& op_;
    const Task& task_;
    const Sides sides_;
    const Range rows_;
    int64_t bundle_, run_bands_, kept_;
    int64_t run_size_, panel_size_;  // vectors, for each tile
    Vec *sums_, *partners_, *panels_;
    float *cell_weights_, *cell_dots_;
    int64_t count_ = 0;  // of tiles under way
    Tile tiles_[kBundle];
    Kernel kernels_[kBundle];
};

// In the order of `values`, so that each thread goes through its own stretch of them once.
template <class Visit>
void for_each_cell(const Index& index, int threads, Visit visit) {
    parallel_for(threads, threads, [&](int64_t thread) {
        const Range cells = share(index.bands * index.panels, threads, thread);
        for (int64_t i = cells.begin; i < cells.end; ++i)
            visit(index.transposed ? i % index.bands * index.panels + i / index.bands : i);
    });
}

// The tasks of a call. Nothing is summed across them but the groups of a sum over rows.
struct Split {
    int64_t groups, parts;  // of the rows; of the bands
    bool one_bundle;        // holds all the rows
};

constexpr int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

// Call `run(task)` for each task, and finish the sums over rows.
template <class Run>
void run_split(const Job& job, Split split, int threads, Run run) {
    const Index& index = job.index;
    const Operands& op = job.op;
    const int64_t size = split.one_bundle ? 0 : round_up(job.start_of(index.bands * index.panels), kWidth);
    const int64_t weights_size = op.product ? size : 0, dots_size = op.dots ? size : 0;
    const int64_t totals_size = op.totals ? round_up(index.sources, kWidth) : 0;
    float* const weights = scratch(Scratch::shared, weights_size + split.groups * (dots_size + totals_size));
    float* const dots = weights + weights_size;
    float* const totals = dots + split.groups * dots_size;

    if (weights_size) {
        for_each_cell(index, threads, [&](int64_t cell) {
            gather(job.slots(cell), op.dtype, op.values, weights + job.start_of(cell));
        });
    }
    zero(totals, split.groups * totals_size);
    parallel_for(split.groups * split.parts, threads, [&](int64_t i) {
        const int64_t group = i / split.parts;
        const Range bands = share(index.bands, split.parts, i % split.parts);
        const Range own{job.start_of(bands.begin * index.panels), job.start_of(bands.end * index.panels)};
        if (dots_size) zero(dots + group * dots_size + own.begin, own.size());
        run(Task{group, bands, split.one_bundle ? nullptr : weights, dots + group * dots_size,
                 totals + group * totals_size});
    });
    if (dots_size) {
        for_each_cell(index, threads, [&](int64_t cell) {
            add_groups(dots, split.groups, dots_size, {job.start_of(cell), job.start_of(cell + 1)});
            scatter(job.slots(cell), dots + job.start_of(cell), op.dtype, op.dots);
        });
    }
    if (op.totals) {
        add_groups(totals, split.groups, totals_size, {0, index.sources});
        Array{op.dtype, op.totals}.visit([&](auto* to, auto) { convert(totals, index.sources, to); });
    }
}

// For rows that do not overlap, which may be cut at any tile.
void multiply(const Job& job, Sides sides, int threads) {
    const Operands& op = job.op;
    const int64_t tiles = ceil_div(op.rows, kTileRows);
    const bool one_bundle = job.one_bundle();
    const int64_t groups =
        one_bundle ? 1 : max(1, op.dots || op.totals ? min(op.rows / 512, kMaxGroups) : min(tiles, threads));
    const int64_t parts = min(job.index.bands, threads / gcd(groups, threads));
    run_split(job, {groups, parts, one_bundle}, threads, [&](const Task& task) {
        const Range own = share(tiles, groups, task.group);
        const Range rows{own.begin * kTileRows, min(own.end * kTileRows, op.rows)};
        if (rows.size()) Sweep(job, task, sides, rows).run();
    });
}

void linear(const Index& index, const Operands& op, int threads) {
    const int64_t inputs = index.pattern->in_features;
    multiply({index, op, inputs, INT64_MAX},
             {Matrix({op.dtype, op.source}, index.sources), Matrix({op.dtype, op.partner}, index.targets),
              Matrix({op.dtype, op.product, op.bias}, index.targets)},
             threads);
}

}  // namespace
}  // namespace regrow

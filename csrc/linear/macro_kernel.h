// The loops around the micro-kernels, blocked for the caches as in BLIS, and their division among threads:
//
//     for each `nc` micro-panels of the batch's rows
//         for each run of `mc` panels of targets          pack their activations, for SDDMM
//             for each `kc` sources                       pack them, in the first run
//                 for each tile, and each micro-panel     call the micro-kernel
#pragma once

#include "base/runtime.h"
#include "linear/micro_kernels.h"
#include "pack/hidden.h"
#include "pack/weights.h"

namespace regrow {
namespace {

constexpr int64_t kMaxMicroPanels = 4;  // the most micro-panels that go through a tile together
constexpr int64_t kNc = 128;            // the most rows, unless the whole batch goes at once
constexpr int64_t kLightRows = 64;      // a batch of up to so many goes at once, however few the weights
static_assert(kLightRows <= kMaxMicroPanels * kNr);

// The panels go by in runs. One side of the product stays in the second-level cache while the other passes: all the
// sources if they fit, and otherwise the sums of a long run.
constexpr int64_t kStayingBytes = 256 << 10, kPassingBytes = 64 << 10;

// One call of a layer.
struct Job {
    const Index& index;
    const Operands& op;
    int64_t channels, period;  // as in Slots

    Slots slots(int64_t tile) const { return {index, tile, channels, period}; }

    // Where a tile starts among the floats of all the slots.
    int64_t start_of(int64_t tile) const { return index.tiles[tile].slot * index.piece_size; }

    // A tile's weights, as the micro-kernels read them.
    void gather_tile(int64_t tile, float* weights) const {
        gather(slots(tile), op.dtype, op.values, weights);
        if (op.paired) pair_weights(weights, slots(tile).floats(), index.transposed ? index.piece.inputs : 1);
    }

    // Whether reading the weights costs so much that several micro-panels should share each read.
    bool heavy() const { return start_of(index.panels * index.k_tiles) > index.targets * index.sources / 3; }

    bool fits_nc() const { return 0 < op.rows && op.rows <= (heavy() ? kMaxMicroPanels * kNr : kLightRows); }
};

// One group of rows against some panels of targets.
struct Task {
    int64_t group;
    Range panels;
    // Null if all rows go at once. Each tile then goes to and from `values` by itself, without leaving the cache.
    float *weights, *grads;
    float* grad_bias;  // of this group; only the task with the first panel adds to it
};

// Where the rows of the Operands' arrays of the same names lie.
struct DenseOperands {
    const Rows &source, &activations, &product;
};

class MacroKernel {
public:
    MacroKernel(const Job& job, const Task& task, DenseOperands dense, Range rows)
        : job_(job), index_(job.index), op_(job.op), task_(task), dense_(dense), rows_(rows) {
        const int64_t most = !task.weights ? kMaxMicroPanels : job.heavy() ? min(kMaxMicroPanels, kNc / kNr) : 1;
        nc_ = min(most, ceil_div(rows.size(), kNr));
        const int64_t feature_bytes = nc_ * kNr * sizeof(float);
        const int64_t run_bytes = index_.sources * feature_bytes <= kStayingBytes ? kPassingBytes : kStayingBytes;
        const int64_t runs = ceil_div(task.panels.size(), max(1, run_bytes / (feature_bytes * kPanel)));
        mc_ = ceil_div(task.panels.size(), runs);
        // Packed sources are kept if another run will need them. Otherwise each kc are packed over the last.
        kept_ = mc_ < task.panels.size() ? index_.k_tiles : 1;
        run_size_ = mc_ * kPanel * kVectors;
        packed_size_ = (index_.kc + 1) * kVectors;
        const int64_t tile_size = task.weights ? 0 : ceil_div(index_.most_slots * index_.piece_size, kWidth);
        const int64_t size = nc_ * (2 * run_size_ + kept_ * packed_size_) + tile_size;
        sums_ = reinterpret_cast<Vec*>(scratch(Scratch::local, (size + tile_size) * kWidth));
        activations_ = sums_ + nc_ * run_size_;
        packed_ = activations_ + nc_ * run_size_;
        tile_weights_ = reinterpret_cast<float*>(sums_ + size - tile_size);
        tile_grads_ = reinterpret_cast<float*>(sums_ + size);
    }

    void run() {
        for (int64_t row = rows_.begin; row < rows_.end;) {
            for (count_ = 0; count_ < nc_ && row < rows_.end; row += kNr) {
                micro_[count_] = micro_panel_at(row, rows_.end);
                if (op_.paired) micro_[count_].vectors = kVectors;
                micro_kernels_[count_] =
                    micro_kernel_for(index_, micro_[count_], op_.paired, op_.product, op_.grad_values);
                ++count_;
            }
            for (Range panels = run_at(task_.panels.begin); panels.size(); panels = run_at(panels.end))
                run_panels(panels);
        }
    }

private:
    void run_panels(Range panels) {
        const Range targets = targets_of(panels);
        for (int64_t t = 0; op_.grad_values && t < count_; ++t)
            pack_activations(micro_[t], targets, activations_ + t * run_size_);
        for (int64_t k = 0; k < index_.k_tiles; ++k) {
            Vec* const packed = packed_ + k % kept_ * nc_ * packed_size_;
            for (int64_t t = 0; panels.begin == task_.panels.begin && t < count_; ++t)
                pack_sources(micro_[t], k, packed + t * packed_size_);
            Region regions[4];
            list_next_regions(panels, k, regions);
            Prefetcher prefetcher(regions, fetches(panels, k));
            for (int64_t panel = panels.begin; (op_.product || op_.grad_values) && panel < panels.end; ++panel)
                run_tile(panel * index_.k_tiles + k, packed, (panel - panels.begin) * kPanel, prefetcher);
        }
        for (int64_t t = 0; op_.product && t < count_; ++t)
            dense_.product.unpack(micro_[t], targets, sums_ + t * run_size_);
    }

    Range sources_of(int64_t k) const { return {k * index_.kc, min((k + 1) * index_.kc, index_.sources)}; }

    // The run that starts at this panel. Past the task's last panel it is empty.
    Range run_at(int64_t panel) const { return {panel, min(panel + mc_, task_.panels.end)}; }

    Range targets_of(Range panels) const { return {panels.begin * kPanel, min(panels.end * kPanel, index_.targets)}; }

    // What is written and packed between these kc sources and the next, and then an empty Region.
    void list_next_regions(Range panels, int64_t k, Region* list) const {
        const auto add = [&](Region region) { *list = region, list += region.count > 0; };
        const bool last_run = panels.end == task_.panels.end;
        const Range rows{micro_[0].first, min(micro_[0].first + count_ * kNr, rows_.end)};
        const Range next_rows = last_run ? Range{rows.end, min(rows.end + nc_ * kNr, rows_.end)} : rows;
        if (k + 1 == index_.k_tiles) {
            if (op_.product) add(dense_.product.region(rows, targets_of(panels)));
            const Range next_run = run_at(last_run ? task_.panels.begin : panels.end);
            if (op_.grad_values) add(dense_.activations.region(next_rows, targets_of(next_run)));
            if (last_run) add(dense_.source.region(next_rows, sources_of(0)));
        } else if (panels.begin == task_.panels.begin) {
            add(dense_.source.region(rows, sources_of(k + 1)));
        }
        *list = {};
    }

    // About how many steps the kernels will take on a Prefetcher in these tiles.
    int64_t fetches(Range panels, int64_t k) const {
        int64_t count = 0;
        for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
            const int64_t tile = panel * index_.k_tiles + k;
            count += index_.piece.inputs == 1
                         ? (index_.tiles[tile + 1].segment - index_.tiles[tile].segment) * kSegmentFetches
                         : job_.slots(tile).floats() * kVectors * (!!op_.product + !!op_.grad_values) / kFetchEvery;
        }
        return count * count_;
    }

    void pack_activations(MicroPanel micro, Range targets, Vec* to) const {
        zero_padding(micro, targets, to);
        const int depth = activation_depth(index_.piece_targets);
        if (depth < kWidth && !op_.paired) return dense_.activations.pack_shallow(micro, depth, targets, to);
        dense_.activations.pack(micro, targets, to);
        if (!op_.paired) return;
        pair_rows(to, padded(targets) * kVectors);
        if (depth < kWidth) make_shallow({micro.first, micro.rows, kVectors / 2}, depth, padded(targets), to);
    }

    void pack_sources(MicroPanel micro, int64_t k, Vec* packed) const {
        const Range sources = sources_of(k);
        dense_.source.pack(micro, sources, packed);
        zero_padding(micro, sources, packed);
        zero(packed + index_.kc * micro.vectors, micro.vectors * kWidth);  // the source of the slots that are padding
        if (op_.grad_bias && task_.panels.begin == 0)
            add_bias_gradient(packed, micro.vectors, sources.size(), task_.grad_bias + sources.begin);
        if (op_.paired) pair_rows(packed, packed_size_);
    }

    // `target` is the tile's first, from the start of the run.
    void run_tile(int64_t tile, const Vec* packed, int64_t target, Prefetcher& prefetcher) const {
        const Slots slots = job_.slots(tile);
        const bool fresh = tile % index_.k_tiles == 0;
        if (!slots.count() && !fresh) return;
        const bool alone = !task_.weights;
        float* const weights = alone || !op_.product ? tile_weights_ : task_.weights + job_.start_of(tile);
        float* const grads = alone || !op_.grad_values ? tile_grads_ : task_.grads + job_.start_of(tile);
        if (alone && op_.product) job_.gather_tile(tile, weights);
        if (alone && op_.grad_values) zero(grads, slots.floats());
        for (int64_t t = 0; t < count_; ++t) {
            const int64_t start = t * run_size_, at = target * micro_[t].vectors;
            micro_kernels_[t]({index_.segments + index_.tiles[tile].segment,
                               index_.segments + index_.tiles[tile + 1].segment, index_.offsets + slots.first(),
                               packed + t * packed_size_, weights, sums_ + start + at, fresh,
                               activations_ + start + (op_.paired ? at / 2 : at), grads, micro_[t].rows, &prefetcher});
        }
        if (alone && op_.grad_values) scatter(slots, grads, op_.dtype, op_.grad_values);
    }

    // Their number, with those past the matrix's edge that a kernel may touch.
    int64_t padded(Range features) const {
        return round_up(features.size(), index_.filled ? kPanel : max(index_.pattern->block.outputs, kMaxPiece));
    }

    void zero_padding(MicroPanel micro, Range features, Vec* packed) const {
        zero(packed + features.size() * micro.vectors, (padded(features) - features.size()) * micro.vectors * kWidth);
    }

    const Job& job_;
    const Index& index_;
    const Operands& op_;
    const Task& task_;
    const DenseOperands dense_;
    const Range rows_;
    int64_t nc_, mc_, kept_;
    int64_t run_size_, packed_size_;  // vectors, for each micro-panel
    Vec *sums_, *activations_, *packed_;
    float *tile_weights_, *tile_grads_;
    int64_t count_ = 0;  // of micro-panels under way
    MicroPanel micro_[kMaxMicroPanels];
    MicroKernel micro_kernels_[kMaxMicroPanels];
};

// In the order of `values`, so that each thread goes through its own stretch of them once.
template <class Visit>
void for_each_tile(const Index& index, int threads, Visit visit) {
    parallel_for(threads, threads, [&](int64_t thread) {
        const Range tiles = share(index.panels * index.k_tiles, threads, thread);
        for (int64_t i = tiles.begin; i < tiles.end; ++i)
            visit(index.transposed ? i % index.panels * index.k_tiles + i / index.panels : i);
    });
}

// The tasks of a call. Nothing is summed across them but the groups of a sum over rows.
struct Split {
    int64_t groups, parts;  // of the rows; of the panels
    bool fits_nc;           // all the rows go at once
};

constexpr int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

// Call `run(task)` for each task, and finish the sums over rows.
template <class Run>
void run_split(const Job& job, Split split, int threads, Run run) {
    const Index& index = job.index;
    const Operands& op = job.op;
    const int64_t size = split.fits_nc ? 0 : round_up(job.start_of(index.panels * index.k_tiles), kWidth);
    const int64_t weights_size = op.product ? size : 0, grads_size = op.grad_values ? size : 0;
    const int64_t bias_size = op.grad_bias ? round_up(index.sources, kWidth) : 0;
    float* const weights = scratch(Scratch::shared, weights_size + split.groups * (grads_size + bias_size));
    float* const grads = weights + weights_size;
    float* const grad_bias = grads + split.groups * grads_size;

    if (weights_size)
        for_each_tile(index, threads, [&](int64_t tile) { job.gather_tile(tile, weights + job.start_of(tile)); });
    zero(grad_bias, split.groups * bias_size);
    parallel_for(split.groups * split.parts, threads, [&](int64_t i) {
        const int64_t group = i / split.parts;
        const Range panels = share(index.panels, split.parts, i % split.parts);
        const Range own{job.start_of(panels.begin * index.k_tiles), job.start_of(panels.end * index.k_tiles)};
        if (grads_size) zero(grads + group * grads_size + own.begin, own.size());
        run(Task{group, panels, split.fits_nc ? nullptr : weights, grads + group * grads_size,
                 grad_bias + group * bias_size});
    });
    if (grads_size) {
        for_each_tile(index, threads, [&](int64_t tile) {
            add_groups(grads, split.groups, grads_size, {job.start_of(tile), job.start_of(tile + 1)});
            scatter(job.slots(tile), grads + job.start_of(tile), op.dtype, op.grad_values);
        });
    }
    if (op.grad_bias) {
        add_groups(grad_bias, split.groups, bias_size, {0, index.sources});
        Array{op.dtype, op.grad_bias}.visit([&](auto* to, auto) { convert(grad_bias, index.sources, to); });
    }
}

// For rows that do not overlap, which may be cut at any micro-panel.
void multiply(const Job& job, DenseOperands dense, int threads) {
    const Operands& op = job.op;
    const int64_t micro_panels = ceil_div(op.rows, kNr);
    const bool fits_nc = job.fits_nc();
    const int64_t groups =
        fits_nc ? 1
                : max(1, op.grad_values || op.grad_bias ? min(op.rows / 512, kMaxGroups) : min(micro_panels, threads));
    const int64_t parts = min(job.index.panels, threads / gcd(groups, threads));
    run_split(job, {groups, parts, fits_nc}, threads, [&](const Task& task) {
        const Range own = share(micro_panels, groups, task.group);
        const Range rows{own.begin * kNr, min(own.end * kNr, op.rows)};
        if (rows.size()) MacroKernel(job, task, dense, rows).run();
    });
}

void linear(const Index& index, const Operands& op, int threads) {
    const Job job{index, op, index.pattern->in_features, INT64_MAX};
    const Array source{op.dtype, op.source}, input{op.dtype, op.activations}, product{op.dtype, op.product, op.bias};
    const Matrix sources(source, index.sources), inputs(input, index.targets), products(product, index.targets);
    if (!op.part.first && op.part.activation == Activation::none)
        return multiply(job, {sources, inputs, products}, threads);
    if (op.part.first == index.transposed)
        return multiply(job, {Hidden(source, index.sources, op.part), inputs, products}, threads);
    if (op.part.first) return multiply(job, {sources, inputs, Hidden(product, index.targets, op.part)}, threads);
    multiply(job,
             {sources, Hidden(input, index.targets, op.part),
              HiddenGradient(product, index.targets, op.part, op.activations)},
             threads);
}

}  // namespace
}  // namespace regrow

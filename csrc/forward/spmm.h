// SpMM: the product of a tile of the sparse matrix and a micro-panel of a dense one. It gives the layer's output and,
// on a transposed Index, the input's gradient. For each weight:
//
//     sums[target] += weight * packed[source]
//
// In all micro-kernels a piece is B x B weights, and each feature of the micro-panel is V vectors.
#pragma once

#include <type_traits>

#include "bf16/pairs.h"
#include "kernels.h"
#include "pack/prefetch.h"

namespace regrow {
namespace {

// Each array starts at the tile's first slot, source or target.
struct MicroKernelArgs {
    const Segment *begin, *end;
    const uint16_t* offsets;
    const Vec* packed;
    const float* weights;
    Vec* sums;
    bool fresh;  // the sums are set, not added to
    const Vec* activations;
    float* grads;
    int64_t rows;
    Prefetcher* prefetcher;
};

// Store or add a strip of accumulators: `Across` of the V vectors of each of `Height` targets.
template <int V, int Height, int Across>
REGROW_INLINE void put_sums(const Vec (&strip)[Height][Across], bool fresh, Vec* to) {
    to = held(to);
    if (fresh) {
        REGROW_UNROLL
        for (int i = 0; i < Height * Across; ++i) to[i / Across * V + i % Across] = strip[i / Across][i % Across];
    } else {
        REGROW_UNROLL
        for (int i = 0; i < Height * Across; ++i) to[i / Across * V + i % Across] += strip[i / Across][i % Across];
    }
}

constexpr int kFetchEvery = 64;     // multiplications, for each step of the Prefetcher
constexpr int kSegmentFetches = 4;  // its steps for each segment of single weights

// A strip of sums, `Across` vectors wide, stays in up to three quarters of the registers.
constexpr int strips(int height, int across) { return ceil_div(height, kRegisters * 3 / 4 / across); }

// Call `run(first, height)` for strips of about one height, a constant, that add up to `Total`.
template <int Total, int Across, class Run>
REGROW_INLINE void for_each_strip(Run run) {
    constexpr int kStrips = strips(Total, Across), kLow = Total / kStrips;
    int64_t first = 0;
    if constexpr (Total % kStrips != 0) {
        REGROW_ROLLED
        for (; first < Total % kStrips * (kLow + 1); first += kLow + 1)
            run(first, std::integral_constant<int, kLow + 1>{});
    }
    REGROW_ROLLED
    for (; first < Total; first += kLow) run(first, std::integral_constant<int, kLow>{});
}

// sums[i][k] += repeat<Depth>(scalars + i * ScalarStride) * vectors[k * VectorStride]
template <int ScalarStride, int VectorStride, int Depth = 1, bool Paired = false, int Height, int Across>
REGROW_INLINE void add_outer_product(Vec (&sums)[Height][Across], const float* scalars, const Vec* vectors) {
    Vec loaded[Across];
    REGROW_UNROLL
    for (int k = 0; k < Across; ++k) loaded[k] = held(vectors[k * VectorStride]);
    REGROW_UNROLL
    for (int i = 0; i < Height; ++i) {
        const Vec repeated = repeat<Depth>(scalars + i * ScalarStride);
        REGROW_UNROLL
        for (int k = 0; k < Across; ++k) sums[i][k] = multiply_add<Paired>(sums[i][k], repeated, loaded[k]);
    }
}

// One segment. Each piece is B rank-1 updates of the accumulators, as in a dense micro-kernel.
template <int B, int V, bool Transposed>
REGROW_INLINE void block_spmm(const MicroKernelArgs& w, int64_t target, Range slots, Prefetcher& prefetcher) {
    constexpr int kTargetStride = Transposed ? 1 : B, kSourceStride = Transposed ? B : 1;
    constexpr int kAcross = min(V, kRegisters / 8);
    // The first pass over a segment would wait for all its weights, so each fetches its share of the next segment's.
    constexpr int kLines = B < 8 ? 0 : ceil_div(B * B / 16, V / kAcross * strips(B, kAcross));
    const float* ahead = w.weights + slots.end * B * B;
    REGROW_ROLLED
    for (int64_t v = 0; v < V; v += kAcross) {
        for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
            Vec sums[height][kAcross] = {};
            const Vec* const packed = held(w.packed + v);
            const float* weights = w.weights + slots.begin * B * B + first * kTargetStride;
            const uint16_t *offset = held(w.offsets + slots.begin), *const end = held(offset + slots.size());
            for (; offset != end; ++offset, weights += B * B) {
                const Vec* const source = held(packed + int64_t(*offset) * V);
                if (B == 4) __builtin_prefetch(packed + int64_t(offset[3]) * V);
                prefetcher.fetch<ceil_div(B * height * kAcross, kFetchEvery)>();
                REGROW_UNROLL
                for (int line = 0; line < kLines; ++line, ahead += 16) __builtin_prefetch(ahead, 0, 2);
                REGROW_UNROLL
                for (int j = 0; j < B; ++j)
                    add_outer_product<kTargetStride, 1>(sums, weights + j * kSourceStride, source + j * V);
            }
            put_sums<V>(sums, w.fresh, w.sums + (target + first) * V + v);
        });
    }
}

}  // namespace
}  // namespace regrow

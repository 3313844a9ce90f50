// The kernels for pieces of B x B weights.
#pragma once

#include <type_traits>

#include "work.h"

namespace regrow {
namespace {

constexpr int kFetchEvery = 64;  // multiplications, for each step of the Lookahead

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
template <int ScalarStride, int VectorStride, int Depth = 1, int Height, int Across>
REGROW_INLINE void add_outer_product(Vec (&sums)[Height][Across], const float* scalars, const Vec* vectors) {
    Vec loaded[Across];
    REGROW_UNROLL
    for (int k = 0; k < Across; ++k) loaded[k] = held(vectors[k * VectorStride]);
    REGROW_UNROLL
    for (int i = 0; i < Height; ++i) {
        const Vec repeated = repeat<Depth>(scalars + i * ScalarStride);
        REGROW_UNROLL
        for (int k = 0; k < Across; ++k) sums[i][k] += repeated * loaded[k];
    }
}

template <int B, int V, bool Transposed>
REGROW_INLINE void segment_sums(const Work& w, int64_t target, Range slots, Lookahead& lookahead) {
    constexpr int kTargetStride = Transposed ? 1 : B, kSourceStride = Transposed ? B : 1;
    constexpr int kAcross = min(V, kRegisters / 8);
    // The first pass over a segment would wait for all its weights, so each fetches its share of the next segment's.
    constexpr int kLines = B < 8 ? 0 : ceil_div(B * B / 16, V / kAcross * strips(B, kAcross));
    const float* ahead = w.weights + slots.end * B * B;
    REGROW_ROLLED
    for (int64_t v = 0; v < V; v += kAcross) {
        for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
            Vec sums[height][kAcross] = {};
            const Vec* const panel = held(w.panel + v);
            const float* weights = w.weights + slots.begin * B * B + first * kTargetStride;
            const uint16_t *offset = held(w.offsets + slots.begin), *const end = held(offset + slots.size());
            for (; offset != end; ++offset, weights += B * B) {
                const Vec* const source = held(panel + int64_t(*offset) * V);
                if (B == 4) __builtin_prefetch(panel + int64_t(offset[kOffsetsAhead]) * V);
                lookahead.fetch<ceil_div(B * height * kAcross, kFetchEvery)>();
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

// The partners of a piece have so many rows in each vector: the fewest with which a load of a source serves two
// multiplications. Each doubling costs a round of folding.
constexpr int partner_depth(int piece) { return piece == 1 ? kWidth : max(1, 2 * kWidth / piece); }

// Only for a transposed Index: a piece of dots has a row for each source.
template <int B, int V>
REGROW_INLINE void segment_dots(const Work& w, int64_t target, Range slots, Lookahead& lookahead) {
    constexpr int kDepth = partner_depth(B), kAcross = B * kDepth / kWidth, kSteps = V * kWidth / kDepth;
    constexpr int kAtOnce = min(4, kSteps), kDotsAhead = 32;
    const int64_t steps = B == 4 ? kSteps : ceil_div(w.rows, kDepth);
    const Vec* partners = w.partners + target * V;
    Vec in_registers[B * V];
    if (B == 4 && B * V <= kRegisters / 2) {
        REGROW_UNROLL
        for (int i = 0; i < B * V; ++i) in_registers[i] = held(partners[i]);
        partners = in_registers;
    }
    Vec* dots = reinterpret_cast<Vec*>(w.dots + slots.begin * B * B);
    const Vec* const panel = held(w.panel);
    const uint16_t *offset = held(w.offsets + slots.begin), *const end = held(offset + slots.size());
    for (; offset != end; ++offset) {
        for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
            constexpr int kSums = height * kAcross;
            static_assert(kSums % kDepth == 0);
            const float* const source = reinterpret_cast<const float*>(held(panel + (*offset + first) * V));
            REGROW_UNROLL
            for (int i = 0; i < kSums / kDepth; i += 16 / kWidth) __builtin_prefetch(dots + kDotsAhead + i);
            Vec sums[height][kAcross] = {}, in_order[kSums];
            for (int64_t step = 0; step < steps; step += kAtOnce) {
                if (step * kSums % kFetchEvery == 0) lookahead.fetch<ceil_div(kAtOnce * kSums, kFetchEvery)>();
                REGROW_UNROLL
                for (int i = 0; i < kAtOnce; ++i)
                    add_outer_product<V * kWidth, kSteps, kDepth>(sums, source + (step + i) * kDepth,
                                                                  partners + step + i);
            }
            REGROW_UNROLL
            for (int i = 0; i < kSums; ++i) in_order[i] = sums[i / kAcross][i % kAcross];
            REGROW_UNROLL
            for (int i = 0; i < kSums; i += kDepth) *dots++ += sum_runs<kDepth>(in_order + i);
        });
    }
}

// The dots of a segment find its sources where the sums have left them, in the first-level cache.
template <int B, int V, bool Sums, bool Dots, bool Transposed = true>
void blocks(const Work w) {
    Lookahead lookahead = *w.lookahead;
    Range slots{0, 0};
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        slots = {slots.end, slots.end + segment->slots};
        if (Sums) segment_sums<B, V, Transposed>(w, segment->target, slots, lookahead);
        if (Dots) segment_dots<B, V>(w, segment->target, slots, lookahead);
    }
    *w.lookahead = lookahead;
}

}  // namespace
}  // namespace regrow

// The micro-kernels on pairs of bfloat16. The sums have V vectors for each feature, and packed rows half as many.
#pragma once

#include "gradients/sddmm.h"

namespace regrow {
namespace {

// As `unstructured_kernel`. Two weights make a pair, whatever their sources.
template <int V, bool Spmm, bool Sddmm, bool Adjacent>
void paired_unstructured_kernel(MicroKernelArgs w) {
    constexpr int kHalf = V / 2, kChains = kStep / 2;
    DeferredSddmm late;
    Prefetcher prefetcher = *w.prefetcher;
    int64_t slot = 0;
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        prefetcher.fetch<kSegmentFetches>();
        Vec sums[kChains][V] = {}, activations[kHalf];
        REGROW_UNROLL
        for (int v = 0; v < kHalf; ++v) activations[v] = Sddmm ? w.activations[segment->target * kHalf + v] : Vec{};
        for (const int64_t end = slot + segment->slots * (Adjacent ? kStep : 1); slot < end; slot += kStep) {
            Vec sources[kStep][kHalf], terms[kStep] = {};
            REGROW_UNROLL
            for (int k = 0; k < kStep; ++k) {
                const int64_t offset = Adjacent ? w.offsets[slot / kStep] + k : held(int64_t(w.offsets[slot + k]));
                REGROW_UNROLL
                for (int v = 0; v < kHalf; ++v) {
                    sources[k][v] = w.packed[offset * kHalf + v];
                    if (Sddmm) terms[k] = multiply_add<true>(terms[k], activations[v], sources[k][v]);
                }
                if (Sddmm) late.push(k, terms[k], w.grads + slot);
            }
            REGROW_UNROLL
            for (int pair = 0; pair < (Spmm ? kChains : 0); ++pair) {
                Vec zipped[V];
                zip_features(sources[2 * pair], sources[2 * pair + 1], zipped);
                const Vec weights = repeat<1>(w.weights + slot / 2 + pair);
                REGROW_UNROLL
                for (int v = 0; v < V; ++v) sums[pair][v] = multiply_add<true>(sums[pair][v], weights, zipped[v]);
            }
        }
        if (!Spmm) continue;
        Vec total[1][V];
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) total[0][v] = sums[0][v] + sums[1][v];
        put_sums<V>(total, w.fresh, w.sums + segment->target * V);
    }
    late.finish();
    *w.prefetcher = prefetcher;
}

// As `block_spmm`, with B / 2 updates of rank 2 for each piece.
template <int B, int V, bool Transposed>
REGROW_INLINE void paired_block_spmm(const MicroKernelArgs& w, int64_t target, Range slots, Prefetcher& prefetcher) {
    constexpr int kTargetStride = Transposed ? 1 : B / 2, kPairStride = Transposed ? B : 1, kPiece = B * B / 2;
    constexpr int kAcross = min(V, kRegisters / 8), kHalf = V / 2;
    REGROW_ROLLED
    for (int64_t v = 0; v < V; v += kAcross) {
        for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
            Vec sums[height][kAcross] = {};
            const float* weights = w.weights + slots.begin * kPiece + first * kTargetStride;
            for (int64_t slot = slots.begin; slot < slots.end; ++slot, weights += kPiece) {
                const Vec* const source = held(w.packed + int64_t(w.offsets[slot]) * kHalf + v / 2);
                prefetcher.fetch<ceil_div(B * height * kAcross, kFetchEvery)>();
                REGROW_UNROLL
                for (int j = 0; j < B / 2; ++j) {
                    Vec zipped[kAcross];
                    zip_features(source + 2 * j * kHalf, source + (2 * j + 1) * kHalf, zipped);
                    add_outer_product<kTargetStride, 1, 1, true>(sums, weights + j * kPairStride, zipped);
                }
            }
            put_sums<V>(sums, w.fresh, w.sums + (target + first) * V + v);
        });
    }
}

}  // namespace
}  // namespace regrow

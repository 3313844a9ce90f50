// The micro-kernels: one tile against one micro-panel. The backward pass fuses SpMM and SDDMM, which read one operand.
#pragma once

#include "bf16/micro_kernels.h"
#include "gradients/sddmm.h"
#include "pack/micro_panel.h"

namespace regrow {
namespace {

// Those of the step after next. It pays with AVX2, where a source is two cache lines and SDDMM leaves loads to spare.
template <bool Adjacent>
REGROW_INLINE void fetch_later_sources(const MicroKernelArgs& w, uint64_t slot) {
    REGROW_UNROLL
    for (int k = 0; k < kStep; ++k) {
        const int64_t offset = Adjacent ? w.offsets[slot / kStep + 2] : w.offsets[slot + 2 * kStep + k];
        const Vec* const source = w.packed + (offset + (Adjacent ? k : 0)) * kVectors;
        __builtin_prefetch(source);
        __builtin_prefetch(source + kVectors / 2);
    }
}

// For single weights. Loading the sources is the limit, so when both results are wanted each load serves both.
// Backward, a block of 4 x 1 is one step of four `Adjacent` sources, which have one offset.
template <int V, bool Spmm, bool Sddmm, bool Adjacent>
void unstructured_kernel(MicroKernelArgs w) {
    constexpr int kChains = min(kStep, (Sddmm ? 4 : 8) / V);  // enough sums under way to hide their latency
    DeferredSddmm late;
    Prefetcher prefetcher = *w.prefetcher;
    int64_t slot = 0;
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        const int64_t target = segment->target;
        prefetcher.fetch<kSegmentFetches>();
        Vec sum[kChains][V] = {}, activations[V];
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) activations[v] = Sddmm ? w.activations[target * V + v] : Vec{};
        for (const int64_t end = slot + segment->slots * (Adjacent ? kStep : 1); slot < end; slot += kStep) {
            uint64_t offsets;
            if (Adjacent)
                offsets = w.offsets[uint64_t(slot) / kStep];
            else
                __builtin_memcpy(&offsets, w.offsets + slot, sizeof offsets);
            const Vec* const first = Adjacent ? held(w.packed + offsets * V) : nullptr;
            if (kWidth == 8 && V == kVectors && Sddmm) fetch_later_sources<Adjacent>(w, slot);
            // One load and four shuffles for the weights. With SDDMM there is no time for shuffles, so each is loaded.
            const Vec four = Spmm ? repeat<4>(w.weights + slot) : Vec{};
            const Vec spread[kStep] = {shuffle<Spread<0>>(four, four), shuffle<Spread<1>>(four, four),
                                       shuffle<Spread<2>>(four, four), shuffle<Spread<3>>(four, four)};
            Vec terms[kStep];
            REGROW_UNROLL
            for (int k = 0; k < kStep; ++k) {
                const Vec* source = Adjacent ? first + k * V : held(w.packed + (offsets >> 16 * k & 0xffff) * V);
                REGROW_UNROLL
                for (int v = 0; v < V; ++v) {
                    const Vec s = Spmm && Sddmm ? held(source[v]) : source[v];
                    if (Spmm) sum[k % kChains][v] += Sddmm ? w.weights[slot + k] * s : spread[k] * s;
                    if (Sddmm) terms[k] = v ? terms[k] + activations[v] * s : activations[v] * s;
                }
                if (Sddmm) late.push(k, terms[k], w.grads + slot);
            }
        }
        if (!Spmm) continue;
        Vec total[1][V];
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) {
            total[0][v] = sum[0][v];
            REGROW_UNROLL
            for (int chain = 1; chain < kChains; ++chain) total[0][v] += sum[chain][v];
        }
        put_sums<V>(total, w.fresh, w.sums + target * V);
    }
    late.finish();
    *w.prefetcher = prefetcher;
}

// For blocks. A segment's SDDMM finds its sources in the first-level cache, where its SpMM has just left them.
template <int B, int V, bool Paired, bool Spmm, bool Sddmm, bool Transposed = true>
void block_kernel(const MicroKernelArgs w) {
    [[maybe_unused]] constexpr int kPacked = Paired ? V / 2 : V;
    Prefetcher prefetcher = *w.prefetcher;
    Range slots{0, 0};
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        slots = {slots.end, slots.end + segment->slots};
        if constexpr (Spmm && Paired) paired_block_spmm<B, V, Transposed>(w, segment->target, slots, prefetcher);
        if constexpr (Spmm && !Paired) block_spmm<B, V, Transposed>(w, segment->target, slots, prefetcher);
        if constexpr (Sddmm && B == 4) small_block_sddmm<kPacked, Paired>(w, segment->target, slots, prefetcher);
        if constexpr (Sddmm && B > 4) block_sddmm<B, kPacked, Paired>(w, segment->target, slots, prefetcher);
    }
    *w.prefetcher = prefetcher;
}

// Forward, for blocks of 4 x 1. Each load of a source serves four targets.
template <int V>
void column_kernel(const MicroKernelArgs w) {
    constexpr int kAcross = min(V, kRegisters / 8);
    Prefetcher prefetcher = *w.prefetcher;
    Range slots{0, 0};
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        slots = {slots.end, slots.end + segment->slots};
        REGROW_ROLLED
        for (int64_t v = 0; v < V; v += kAcross) {
            prefetcher.fetch<kSegmentFetches>();
            Vec sums[4][kAcross] = {};
            const Vec* const packed = held(w.packed + v);
            for (int64_t slot = slots.begin; slot < slots.end; ++slot)
                add_outer_product<1, 1>(sums, w.weights + slot * 4, held(packed + int64_t(w.offsets[slot]) * V));
            put_sums<V>(sums, w.fresh, w.sums + segment->target * V + v);
        }
    }
    *w.prefetcher = prefetcher;
}

using MicroKernel = void (*)(MicroKernelArgs);

template <int V, bool Paired, bool Adjacent>
MicroKernel unstructured_kernel_for(bool spmm, bool sddmm) {
    if constexpr (Paired) {
        return !sddmm  ? paired_unstructured_kernel<V, true, false, Adjacent>
               : !spmm ? paired_unstructured_kernel<V, false, true, Adjacent>
                       : paired_unstructured_kernel<V, true, true, Adjacent>;
    } else {
        return !sddmm  ? unstructured_kernel<V, true, false, Adjacent>
               : !spmm ? unstructured_kernel<V, false, true, Adjacent>
                       : unstructured_kernel<V, true, true, Adjacent>;
    }
}

template <int B, int V, bool Paired>
MicroKernel block_kernel_for(bool spmm, bool sddmm, bool transposed) {
    if (sddmm) return spmm ? block_kernel<B, V, Paired, true, true> : block_kernel<B, V, Paired, false, true>;
    return transposed ? block_kernel<B, V, Paired, true, false> : block_kernel<B, V, Paired, true, false, false>;
}

template <int V, bool Paired>
MicroKernel micro_kernel_for(const Index& index, bool spmm, bool sddmm) {
    if (index.piece.outputs == 1) return unstructured_kernel_for<V, Paired, false>(spmm, sddmm);
    if (index.piece.inputs == 1)
        return index.transposed ? unstructured_kernel_for<V, Paired, true>(spmm, sddmm) : column_kernel<V>;
    MicroKernel kernel = nullptr;
    with_constant<4, 8, 16>(index.piece.inputs, [&](auto side) {
        kernel = block_kernel_for<decltype(side)::value, V, Paired>(spmm, sddmm, index.transposed);
    });
    return kernel;
}

// A micro-panel of pairs is always a full one.
MicroKernel micro_kernel_for(const Index& index, MicroPanel micro, bool paired, bool spmm, bool sddmm) {
    if constexpr (kHasPairs) {
        if (paired) return micro_kernel_for<kVectors, true>(index, spmm, sddmm);
    }
    MicroKernel kernel = nullptr;
    with_constant<1, 2, kVectors>(micro.vectors, [&](auto vectors) {
        kernel = micro_kernel_for<decltype(vectors)::value, false>(index, spmm, sddmm);
    });
    return kernel;
}

}  // namespace
}  // namespace regrow

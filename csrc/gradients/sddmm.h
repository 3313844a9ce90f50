// SDDMM: the weights' gradient, a product of two dense matrices that is computed only where the pattern has weights.
// `packed` holds the output's gradient, and the dot product runs over the rows of the micro-panel:
//
//     grads[weight] += activations[target] . packed[source]
#pragma once

#include "forward/spmm.h"

namespace regrow {
namespace {

// For blocks, a vector of activations holds only so many rows, of several features (see `pack_shallow`). It is the
// fewest with which a load of a source serves two multiplications: each doubling costs a round of horizontal sums.
constexpr int activation_depth(int piece) { return piece == 1 ? kWidth : max(1, 2 * kWidth / piece); }

// One segment of a transposed Index, so a piece of `grads` has a row for each source.
template <int B, int V, bool Paired>
REGROW_INLINE void block_sddmm(const MicroKernelArgs& w, int64_t target, Range slots, Prefetcher& prefetcher) {
    constexpr int kDepth = activation_depth(B), kAcross = B * kDepth / kWidth, kSteps = V * kWidth / kDepth;
    constexpr int kAtOnce = min(4, kSteps), kGradsAhead = 32;
    const int64_t steps = B == 4 || Paired ? kSteps : ceil_div(w.rows, kDepth);
    const Vec* activations = w.activations + target * V;
    Vec in_registers[B * V];
    if (B == 4 && B * V <= kRegisters / 2) {
        REGROW_UNROLL
        for (int i = 0; i < B * V; ++i) in_registers[i] = held(activations[i]);
        activations = in_registers;
    }
    Vec* grads = reinterpret_cast<Vec*>(w.grads + slots.begin * B * B);
    const Vec* const packed = held(w.packed);
    const uint16_t *offset = held(w.offsets + slots.begin), *const end = held(offset + slots.size());
    for (; offset != end; ++offset) {
        for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
            constexpr int kSums = height * kAcross;
            static_assert(kSums % kDepth == 0);
            const float* const source = reinterpret_cast<const float*>(held(packed + (*offset + first) * V));
            REGROW_UNROLL
            for (int i = 0; i < kSums / kDepth; i += 16 / kWidth) __builtin_prefetch(grads + kGradsAhead + i);
            Vec sums[height][kAcross] = {}, in_order[kSums];
            for (int64_t step = 0; step < steps; step += kAtOnce) {
                if (step * kSums % kFetchEvery == 0) prefetcher.fetch<ceil_div(kAtOnce * kSums, kFetchEvery)>();
                REGROW_UNROLL
                for (int i = 0; i < kAtOnce; ++i)
                    add_outer_product<V * kWidth, kSteps, kDepth, Paired>(sums, source + (step + i) * kDepth,
                                                                          activations + step + i);
            }
            REGROW_UNROLL
            for (int i = 0; i < kSums; ++i) in_order[i] = sums[i / kAcross][i % kAcross];
            REGROW_UNROLL
            for (int i = 0; i < kSums; i += kDepth) *grads++ += sum_runs<kDepth>(in_order + i);
        });
    }
}

// For single weights: finishes a step's dot products two steps later. A horizontal sum is a long chain of dependent
// instructions, which would otherwise fill the processor's scheduler.
class DeferredSddmm {
public:
    REGROW_INLINE void push(const Vec (&terms)[kStep], float* grads) {
        REGROW_UNROLL
        for (int k = 0; k < kStep; ++k) terms_[k] = terms[k];
        terms_to_ = reinterpret_cast<Quad*>(grads);
    }

    REGROW_INLINE void advance() {
        if (folded_to_) *folded_to_ += finish_quad(folded_);
        folded_ = fold_all<kStep>(terms_);
        folded_to_ = terms_to_;
    }

private:
    Vec terms_[kStep] = {}, folded_ = {};
    Quad *terms_to_ = nullptr, *folded_to_ = nullptr;
};

}  // namespace
}  // namespace regrow

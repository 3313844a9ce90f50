// SDDMM: the weights' gradient, a product of two dense matrices that is computed only where the pattern has weights.
// `packed` holds the output's gradient, and the dot product runs over the rows of the micro-panel:
//
//     grads[weight] += activations[target] . packed[source]
//
// Each dot product ends in a horizontal sum, a long chain of dependent instructions. Where there is little else to do
// for a weight, the processor would wait for it. So its links are spread among the next weights' multiplications.
#pragma once

#include "forward/spmm.h"

namespace regrow {
namespace {

// For blocks, a vector of activations holds only so many rows, of several features (see `pack_shallow`). It is the
// fewest with which a load of a source serves two multiplications: each doubling costs a round of horizontal sums.
constexpr int activation_depth(int piece) { return piece == 1 ? kWidth : max(1, 2 * kWidth / piece); }

constexpr int kGradsAhead = 32;  // vectors

// One segment of a transposed Index, so a piece of `grads` has a row for each source.
template <int B, int V, bool Paired>
REGROW_INLINE void block_sddmm(const MicroKernelArgs& w, int64_t target, Range slots, Prefetcher& prefetcher) {
    constexpr int kDepth = activation_depth(B), kAcross = B * kDepth / kWidth, kSteps = V * kWidth / kDepth;
    constexpr int kAtOnce = min(4, kSteps);
    const int64_t steps = Paired ? kSteps : ceil_div(w.rows, kDepth);
    const Vec* const activations = w.activations + target * V;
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

// The same for blocks of 4, where each block ends the sums of the one before. The first adds zeros to its own.
template <int V, bool Paired>
REGROW_INLINE void small_block_sddmm(const MicroKernelArgs& w, int64_t target, Range slots, Prefetcher& prefetcher) {
    constexpr int kDepth = activation_depth(4), kSteps = 2 * V, kResults = 16 / kWidth, kLinks = 8;
    constexpr bool kInRegisters = 4 * V <= kRegisters / 2;
    if (!slots.size()) return;
    const Vec* activations = w.activations + target * V;
    Vec in_registers[4 * V];
    if (kInRegisters) {
        REGROW_UNROLL
        for (int i = 0; i < 4 * V; ++i) in_registers[i] = held(activations[i]);
        activations = in_registers;
    }
    Vec* grads = reinterpret_cast<Vec*>(w.grads + slots.begin * 16);
    Vec late[4] = {}, *late_to = grads;
    const auto link = [&](int step) REGROW_INLINE_LAMBDA {
        REGROW_UNROLL
        for (int i = 0; i < kResults; ++i) {
            if (step == 1) late[i] = held(fold_all<kDepth / 2, 2>(late + i * kDepth / 2));
            if (step == 3) late[i] = held(shuffle<Folded<kDepth>>(late[i], late[i]));
            if (step == 6) late_to[i] += late[i];
        }
    };
    const Vec* const packed = held(w.packed);
    const uint16_t *offset = held(w.offsets + slots.begin), *const end = held(offset + slots.size());
    for (; offset != end; ++offset, grads += kResults) {
        const float* const source = reinterpret_cast<const float*>(held(packed + *offset * V));
        __builtin_prefetch(grads + kGradsAhead);
        prefetcher.fetch<ceil_div(kSteps * 8, kFetchEvery)>();
        if (!kInRegisters) activations = held(activations);  // or the compiler would copy them all to the stack
        Vec sums[4][2] = {};
        REGROW_UNROLL
        for (int step = 0; step < kLinks; ++step) {
            if (step < kSteps)
                add_outer_product<V * kWidth, kSteps, kDepth, Paired>(sums, source + step * kDepth, activations + step);
            REGROW_UNROLL
            for (int i = 0; i < 8; ++i) sums[i / 2][i % 2] = held(sums[i / 2][i % 2]);  // keeps the steps in order
            link(step);
        }
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) late[i] = held(fold<1>(sums[i][0], sums[i][1]));
        late_to = grads;
    }
    REGROW_UNROLL
    for (int step = 0; step < kLinks; ++step) link(step);
}

// For single weights, where each weight of a step takes one link of the sums.
class DeferredSddmm {
public:
    // The terms of the step's weight k, whose first weight has its gradient at `grads`.
    REGROW_INLINE void push(int k, Vec terms, float* grads) {
        terms_[k] = terms;
        if (k == 0) second_ = held(fold<1>(terms_[2], terms_[3]));
        if (k == 1) folded_ = held(fold<2>(first_, second_));
        if (k == 2) first_ = held(fold<1>(terms_[0], terms_[1]));
        if (k == 3) {
            if (to_) *to_ += finish_quad(folded_);
            to_ = reinterpret_cast<Quad*>(grads);
        }
    }

    REGROW_INLINE void finish() {
        REGROW_UNROLL
        for (int k = 0; k < kStep; ++k) push(k, Vec{}, nullptr);
    }

private:
    Vec terms_[kStep] = {}, first_ = {}, second_ = {}, folded_ = {};
    Quad* to_ = nullptr;
};

}  // namespace
}  // namespace regrow

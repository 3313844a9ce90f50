// The kernel for single weights.
#pragma once

#include "work.h"

namespace regrow {
namespace {

constexpr int kSegmentFetches = 4;  // of the Lookahead

// Finishes the dot products of a step two steps later. Folding is a long chain of dependent instructions, which would
// otherwise fill the processor's scheduler while they wait for their loads.
class LateDots {
public:
    REGROW_INLINE void push(const Vec (&terms)[kStep], float* dots) {
        REGROW_UNROLL
        for (int k = 0; k < kStep; ++k) terms_[k] = terms[k];
        terms_to_ = reinterpret_cast<Quad*>(dots);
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

// Loading the sources is the limit, so when both results are wanted each load serves both.
template <int V, bool Sums, bool Dots>
void single_weights(Work w) {
    constexpr int kChains = min(kStep, (Dots ? 4 : 8) / V);  // enough sums under way to hide their latency
    LateDots late;
    Lookahead lookahead = *w.lookahead;
    int64_t slot = 0;
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        const int64_t target = segment->target;
        lookahead.fetch<kSegmentFetches>();
        Vec sum[kChains][V] = {}, partner[V];
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) partner[v] = Dots ? w.partners[target * V + v] : Vec{};
        for (const int64_t end = slot + segment->slots; slot < end; slot += kStep) {
            if (Dots) late.advance();
            uint64_t offsets;
            __builtin_memcpy(&offsets, w.offsets + slot, sizeof offsets);
            // One load and four shuffles for the weights. With Dots there is no time for shuffles, so each is loaded.
            const Vec four = Sums ? repeat<4>(w.weights + slot) : Vec{};
            const Vec spread[kStep] = {shuffle<Spread<0>>(four, four), shuffle<Spread<1>>(four, four),
                                       shuffle<Spread<2>>(four, four), shuffle<Spread<3>>(four, four)};
            Vec terms[kStep];
            REGROW_UNROLL
            for (int k = 0; k < kStep; ++k) {
                const Vec* source = held(w.panel + (offsets >> 16 * k & 0xffff) * V);
                REGROW_UNROLL
                for (int v = 0; v < V; ++v) {
                    const Vec s = Sums && Dots ? held(source[v]) : source[v];
                    if (Sums) sum[k % kChains][v] += Dots ? w.weights[slot + k] * s : spread[k] * s;
                    if (Dots) terms[k] = v ? terms[k] + partner[v] * s : partner[v] * s;
                }
            }
            if (Dots) late.push(terms, w.dots + slot);
        }
        if (!Sums) continue;
        Vec total[1][V];
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) {
            total[0][v] = sum[0][v];
            REGROW_UNROLL
            for (int chain = 1; chain < kChains; ++chain) total[0][v] += sum[chain][v];
        }
        put_sums<V>(total, w.fresh, w.sums + target * V);
    }
    late.advance();
    late.advance();
    *w.lookahead = lookahead;
}

}  // namespace
}  // namespace regrow

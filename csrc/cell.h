// The arithmetic on one cell of an Index and one tile, whose features are V vectors each. For each weight:
//
//     sums[target] += weight * panel[source]
//     dots[weight] += partners[target] . panel[source]
#pragma once

#include "tile.h"

namespace regrow {
namespace {

// Each array starts at the cell's first slot, source or target.
struct Work {
    const Segment *begin, *end;
    const uint16_t* offsets;
    const Vec* panel;
    const float* weights;
    Vec* sums;
    const Vec* partners;
    float* dots;
};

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

// Block 1. Loading the sources is the limit, so when both results are wanted each load serves both.
template <int V, bool Sums, bool Dots>
void single_weights(Work w) {
    constexpr int kChains = min(kStep, (Dots ? 4 : 8) / V);  // enough sums under way to hide their latency
    LateDots late;
    int64_t slot = 0;
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        const int64_t target = segment->target;
        Vec sum[kChains][V] = {}, partner[V];
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) partner[v] = Dots ? w.partners[target * V + v] : Vec{};
        for (const int64_t end = slot + segment->slots; slot < end; slot += kStep) {
            if (Dots) late.advance();
            uint64_t offsets;
            __builtin_memcpy(&offsets, w.offsets + slot, sizeof offsets);
            // One load and four shuffles for the weights, unless the arithmetic units are as busy as the loads.
            const Vec four = Sums ? repeat_quad(w.weights + slot) : Vec{};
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
        REGROW_UNROLL
        for (int v = 0; v < V; ++v) {
            REGROW_UNROLL
            for (int chain = 1; chain < kChains; ++chain) sum[0][v] += sum[chain][v];
            w.sums[target * V + v] += sum[0][v];
        }
    }
    late.advance();
    late.advance();
}

// The kernels for larger blocks keep kStrip x 4 sums in half of the registers.
constexpr int kStrip = kRegisters / 8;

template <int B, int V, bool Transposed>
void block_sums(Work w) {
    constexpr int kTargetStride = Transposed ? 1 : B, kSourceStride = Transposed ? B : 1;
    int64_t begin = 0;
    for (const Segment* segment = w.begin; segment != w.end; begin += segment++->slots) {
        const int64_t end = begin + segment->slots;
        REGROW_ROLLED
        for (int64_t strip = 0; strip < B; strip += kStrip) {
            Vec sum[kStrip][V] = {};
            for (int64_t slot = begin; slot < end; ++slot) {
                const Vec* source = w.panel + int64_t(w.offsets[slot]) * V;
                const float* weights = w.weights + slot * B * B + strip * kTargetStride;
                REGROW_UNROLL
                for (int j = 0; j < B; ++j) {
                    Vec s[V];
                    REGROW_UNROLL
                    for (int v = 0; v < V; ++v) s[v] = held(source[j * V + v]);
                    REGROW_UNROLL
                    for (int i = 0; i < kStrip; ++i) {
                        REGROW_UNROLL
                        for (int v = 0; v < V; ++v) sum[i][v] += weights[i * kTargetStride + j * kSourceStride] * s[v];
                    }
                }
            }
            Vec* const sums = w.sums + (segment->target + strip) * V;
            REGROW_UNROLL
            for (int i = 0; i < kStrip * V; ++i) sums[i] += sum[i / V][i % V];
        }
    }
}

// A block as wide as a vector takes its partners packed by quads. Each vector of sums then belongs to several targets,
// which leaves a quarter as much folding on the widest vectors.
constexpr bool by_quads(int block) { return block >= kWidth; }

// The dot products of kStrip sources with four partners, folded: `quads[j * Stride]` gets those of source j.
template <int V, int Stride>
REGROW_INLINE void dots_of_four(const Vec* source, const Vec* partner, Vec* quads) {
    Vec terms[kStrip][4] = {};
    REGROW_UNROLL
    for (int v = 0; v < V; ++v) {
        Vec p[4];
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) p[i] = held(partner[i * V + v]);
        REGROW_UNROLL
        for (int j = 0; j < kStrip; ++j) {
            const Vec s = held(source[j * V + v]);
            REGROW_UNROLL
            for (int i = 0; i < 4; ++i) terms[j][i] = v ? terms[j][i] + p[i] * s : p[i] * s;
        }
    }
    REGROW_UNROLL
    for (int j = 0; j < kStrip; ++j) quads[j * Stride] = fold_all<4>(terms[j]);
}

// The same for kWidth partners packed by quads. These need no more folding.
template <int V, int Stride>
REGROW_INLINE void dots_by_quads(const Vec* source, const Vec* partner, Vec* dots) {
    Vec terms[kStrip][4] = {};
    REGROW_ROLLED
    for (int64_t v = 0; v < V; ++v) {
        REGROW_UNROLL
        for (int row = 0; row < kWidth; row += 4) {
            Vec p[4];
            REGROW_UNROLL
            for (int i = 0; i < 4; ++i) p[i] = held(partner[(row + i) * V + v]);
            REGROW_UNROLL
            for (int j = 0; j < kStrip; ++j) {
                const Vec s = repeat_quad(reinterpret_cast<const float*>(source + j * V + v) + row);
                REGROW_UNROLL
                for (int i = 0; i < 4; ++i) terms[j][i] += p[i] * s;
            }
        }
    }
    REGROW_UNROLL
    for (int j = 0; j < kStrip; ++j) dots[j * Stride] += fold_all<4>(terms[j]);
}

// Only for a transposed Index: a block of dots has a row for each source.
template <int B, int V>
void block_dots(Work w) {
    const uint16_t* offset = w.offsets;
    Vec* dots = reinterpret_cast<Vec*>(w.dots);
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        const Vec* const partners = w.partners + int64_t(segment->target) * V;
        for (const uint16_t* end = offset + segment->slots; offset != end; ++offset) {
            REGROW_ROLLED
            for (int64_t strip = 0; strip < B; strip += kStrip, dots += kStrip * B / kWidth) {
                const Vec* const source = w.panel + (*offset + strip) * V;
                if constexpr (by_quads(B)) {
                    REGROW_ROLLED
                    for (int64_t i = 0; i < B; i += kWidth)
                        dots_by_quads<V, B / kWidth>(held(source), held(partners + i * V), dots + i / kWidth);
                } else {
                    Vec quads[kStrip * B / 4];
                    REGROW_UNROLL
                    for (int i = 0; i < B; i += 4)
                        dots_of_four<V, B / 4>(held(source), held(partners + i * V), quads + i / 4);
                    REGROW_UNROLL
                    for (int i = 0; i < kStrip * B; i += kWidth)
                        dots[i / kWidth] += fold_all<kWidth / 4, 4>(quads + i / 4);
                }
            }
        }
    }
}

using Kernel = void (*)(Work);

template <int B, int V>
void block_sums_and_dots(Work w) {
    block_sums<B, V, true>(w);
    block_dots<B, V>(w);
}

template <int B, int V>
Kernel kernel_for(bool sums, bool dots, bool transposed) {
    if constexpr (B == 1) {
        return !dots   ? single_weights<V, true, false>
               : !sums ? single_weights<V, false, true>
                       : single_weights<V, true, true>;
    } else {
        if (dots) return sums ? block_sums_and_dots<B, V> : block_dots<B, V>;
        return transposed ? block_sums<B, V, true> : block_sums<B, V, false>;
    }
}

// Null if there is nothing to do.
Kernel kernel_for(const Index& index, int64_t vectors, bool sums, bool dots) {
    Kernel kernel = nullptr;
    with_block(index.block, [&](auto block) {
        constexpr int B = decltype(block)::value;
        if (sums || dots)
            kernel = (vectors == 1   ? kernel_for<B, 1>
                      : vectors == 2 ? kernel_for<B, 2>
                                     : kernel_for<B, kVectors>)(sums, dots, index.transposed);
    });
    return kernel;
}

}  // namespace
}  // namespace regrow

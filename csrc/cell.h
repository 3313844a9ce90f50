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
    int64_t rows;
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

// The kernels for larger pieces keep a strip of sums, `Across` vectors wide, in up to three quarters of the registers.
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

// sums[i][k] += scalars[i * ScalarStride] * vectors[k * VectorStride]
template <int ScalarStride, int VectorStride, int Height, int Across>
REGROW_INLINE void add_outer_product(Vec (&sums)[Height][Across], const float* scalars, const Vec* vectors) {
    Vec loaded[Across];
    REGROW_UNROLL
    for (int k = 0; k < Across; ++k) loaded[k] = held(vectors[k * VectorStride]);
    REGROW_UNROLL
    for (int i = 0; i < Height; ++i) {
        REGROW_UNROLL
        for (int k = 0; k < Across; ++k) sums[i][k] += scalars[i * ScalarStride] * loaded[k];
    }
}

template <int Stride, int Height, int Across>
REGROW_INLINE void add_strip(const Vec (&strip)[Height][Across], Vec* to) {
    REGROW_UNROLL
    for (int i = 0; i < Height * Across; ++i) to[i / Across * Stride + i % Across] += strip[i / Across][i % Across];
}

template <int B, int V, bool Transposed>
void block_sums(Work w) {
    constexpr int kTargetStride = Transposed ? 1 : B, kSourceStride = Transposed ? B : 1;
    constexpr int kAcross = min(V, kRegisters / 8);
    // The first pass over a segment would wait for all its weights, so each fetches its share of the next segment's.
    constexpr int kLines = B < 8 ? 0 : ceil_div(B * B / 16, V / kAcross * strips(B, kAcross));
    int64_t begin = 0;
    for (const Segment* segment = w.begin; segment != w.end; begin += segment++->slots) {
        const int64_t end = begin + segment->slots;
        const float* ahead = w.weights + end * B * B;
        REGROW_ROLLED
        for (int64_t v = 0; v < V; v += kAcross) {
            for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
                Vec sums[height][kAcross] = {};
                for (int64_t slot = begin; slot < end; ++slot) {
                    const Vec* const source = held(w.panel + int64_t(w.offsets[slot]) * V + v);
                    const float* const weights = w.weights + slot * B * B + first * kTargetStride;
                    REGROW_UNROLL
                    for (int line = 0; line < kLines; ++line, ahead += 16) __builtin_prefetch(ahead, 0, 2);
                    REGROW_UNROLL
                    for (int j = 0; j < B; ++j)
                        add_outer_product<kTargetStride, 1>(sums, weights + j * kSourceStride, source + j * V);
                }
                add_strip<V>(sums, w.sums + (segment->target + first) * V + v);
            });
        }
    }
}

// A piece as wide as a vector takes its partners upright. Its dots are then a sum of outer products, with no folding.
constexpr bool upright_partners(int piece) { return piece >= kWidth; }

template <int B, int V>
REGROW_INLINE void wide_dots(const Vec* source, const Vec* partners, int64_t rows, Vec* dots) {
    constexpr int kAcross = B / kWidth;
    for_each_strip<B, kAcross>([&](int64_t first, auto height) REGROW_INLINE_LAMBDA {
        const float* const scalars = reinterpret_cast<const float*>(source + first * V);
        Vec sums[height][kAcross] = {};
        _Pragma("GCC unroll 2") for (int64_t row = 0; row < rows; ++row)
            add_outer_product<V * kWidth, V * kWidth>(sums, scalars + row, partners + row);
        add_strip<kAcross>(sums, dots + first * kAcross);
    });
}

// The dot products of as many sources as fill half of the registers, each with four partners.
constexpr int kDotSources = kRegisters / 8;

// Folded once: `quads[j * Stride]` gets those of source j.
template <int V, int Stride>
REGROW_INLINE void dots_of_four(const Vec* source, const Vec* partner, Vec* quads) {
    Vec terms[kDotSources][4] = {};
    REGROW_UNROLL
    for (int v = 0; v < V; ++v) {
        Vec p[4];
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) p[i] = held(partner[i * V + v]);
        REGROW_UNROLL
        for (int j = 0; j < kDotSources; ++j) {
            const Vec s = held(source[j * V + v]);
            REGROW_UNROLL
            for (int i = 0; i < 4; ++i) terms[j][i] = v ? terms[j][i] + p[i] * s : p[i] * s;
        }
    }
    REGROW_UNROLL
    for (int j = 0; j < kDotSources; ++j) quads[j * Stride] = fold_all<4>(terms[j]);
}

template <int B, int V>
REGROW_INLINE void narrow_dots(const Vec* source, const Vec* partners, Vec* dots) {
    REGROW_ROLLED
    for (int64_t first = 0; first < B; first += kDotSources, dots += kDotSources * B / kWidth) {
        Vec quads[kDotSources * B / 4];
        REGROW_UNROLL
        for (int i = 0; i < B; i += 4)
            dots_of_four<V, B / 4>(held(source + first * V), held(partners + i * V), quads + i / 4);
        REGROW_UNROLL
        for (int i = 0; i < kDotSources * B; i += kWidth) dots[i / kWidth] += fold_all<kWidth / 4, 4>(quads + i / 4);
    }
}

// Only for a transposed Index: a piece of dots has a row for each source.
template <int B, int V>
void block_dots(Work w) {
    const uint16_t* offset = w.offsets;
    Vec* dots = reinterpret_cast<Vec*>(w.dots);
    for (const Segment* segment = w.begin; segment != w.end; ++segment) {
        const Vec* const partners = w.partners + int64_t(segment->target) * V;
        for (const uint16_t* end = offset + segment->slots; offset != end; ++offset, dots += B * B / kWidth) {
            if constexpr (upright_partners(B)) {
                wide_dots<B, V>(w.panel + int64_t(*offset) * V, partners, w.rows, dots);
            } else {
                narrow_dots<B, V>(w.panel + int64_t(*offset) * V, partners, dots);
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

Kernel kernel_for(const Index& index, Tile tile, bool sums, bool dots) {
    Kernel kernel = nullptr;
    with_constant<1, 4, 8, 16>(index.piece, [&](auto piece) {
        with_constant<1, 2, kVectors>(tile.vectors, [&](auto vectors) {
            kernel = kernel_for<decltype(piece)::value, decltype(vectors)::value>(sums, dots, index.transposed);
        });
    });
    return kernel;
}

}  // namespace
}  // namespace regrow

// A small dense product on operands that are in the caches already.
#pragma once

#include <type_traits>

#include "bf16/pairs.h"

namespace regrow::dense {
namespace {

constexpr int kAcross = 2;    // vectors that a strip of the result is wide
constexpr int kLowStrip = 4;  // the result's height is a multiple of this

// Element (i, k) is at `data[i * down + k * across]`.
struct Scalars {
    const float* data;
    int64_t down, across;
};

// Rows of vectors, `stride` vectors apart.
struct Vectors {
    Vec* data;
    int64_t stride;

    Vec* operator[](int64_t row) const { return data + row * stride; }
    Vectors from(int64_t row) const { return {(*this)[row], stride}; }
    Scalars scalars() const { return {reinterpret_cast<const float*>(data), stride * kWidth, 1}; }
    Scalars transposed() const { return {reinterpret_cast<const float*>(data), 1, stride * kWidth}; }
};

// A product of pairs (see bf16/pairs.h) takes two steps of its sums at once. So its left factor is rounded with two
// neighbours of a row in each lane, and its right factor with two of a column. `to` may be `from`.
REGROW_INLINE void pair_in_rows(Vectors from, int64_t rows, int64_t vectors, Vectors to) {
    for (int64_t row = 0; row < rows; ++row) {
        for (int64_t v = 0; v < vectors; v += 2) to[row][v / 2] = round_both(from[row][v], from[row][v + 1]);
    }
}

REGROW_INLINE void pair_in_columns(Vectors from, int64_t rows, int64_t vectors, Vectors to) {
    for (int64_t row = 0; row < rows; row += 2) {
        for (int64_t v = 0; v < vectors; ++v) to[row / 2][v] = round_in_turns<1>(from[row][v], from[row + 1][v]);
    }
}

template <int Height, bool Add, bool Paired>
REGROW_INLINE void multiply_strip(Scalars a, Vectors b, int64_t depth, Vectors c) {
    Vec sums[Height][kAcross];
    REGROW_UNROLL
    for (int i = 0; i < Height * kAcross; ++i)
        sums[i / kAcross][i % kAcross] = Add ? c[i / kAcross][i % kAcross] : Vec{};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
        const Vec loaded[kAcross] = {held(b[k][0]), held(b[k][1])};
        REGROW_UNROLL
        for (int i = 0; i < Height; ++i) {
            const Vec scalar = repeat<1>(a.data + i * a.down + k * a.across);
            sums[i][0] = multiply_add<Paired>(sums[i][0], scalar, loaded[0]);
            sums[i][1] = multiply_add<Paired>(sums[i][1], scalar, loaded[1]);
        }
    }
    REGROW_UNROLL
    for (int i = 0; i < Height * kAcross; ++i) c[i / kAcross][i % kAcross] = sums[i / kAcross][i % kAcross];
}

// c = a @ b, or c += a @ b. The result has `height` rows of `vectors`, a multiple of kAcross.
template <bool Add, bool Paired>
REGROW_INLINE void multiply(Scalars a, Vectors b, int64_t height, int64_t depth, int64_t vectors, Vectors c) {
    constexpr int kHighStrip = kRegisters * 3 / 4 / kAcross, kBoth = 12;  // a multiple of both heights
    for (int64_t v = 0; v < vectors; v += kAcross) {
        const auto strip = [&](auto rows, int64_t i) REGROW_INLINE_LAMBDA {
            multiply_strip<rows, Add, Paired>({a.data + i * a.down, a.down, a.across}, {b.data + v, b.stride}, depth,
                                              {c[i] + v, c.stride});
        };
        int64_t i = 0;
        for (; i < height / kBoth * kBoth; i += kHighStrip) strip(std::integral_constant<int, kHighStrip>{}, i);
        if constexpr (kHighStrip > 2 * kLowStrip) {
            for (; i + 2 * kLowStrip <= height; i += 2 * kLowStrip)
                strip(std::integral_constant<int, 2 * kLowStrip>{}, i);
        }
        for (; i < height; i += kLowStrip) strip(std::integral_constant<int, kLowStrip>{}, i);
    }
}

}  // namespace
}  // namespace regrow::dense

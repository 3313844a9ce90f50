// A small dense product on operands that are in the caches already.
#pragma once

#include <type_traits>

#include "base/simd.h"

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

template <int Height, bool Add>
REGROW_INLINE void multiply_strip(Scalars a, Vectors b, int64_t depth, Vectors c) {
    Vec sums[Height][kAcross];
    REGROW_UNROLL
    for (int i = 0; i < Height * kAcross; ++i) sums[i / kAcross][i % kAcross] = Add ? c[i / kAcross][i % kAcross] : Vec{};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
        const Vec loaded[kAcross] = {held(b[k][0]), held(b[k][1])};
        REGROW_UNROLL
        for (int i = 0; i < Height; ++i) {
            const Vec scalar = repeat<1>(a.data + i * a.down + k * a.across);
            sums[i][0] += scalar * loaded[0];
            sums[i][1] += scalar * loaded[1];
        }
    }
    REGROW_UNROLL
    for (int i = 0; i < Height * kAcross; ++i) c[i / kAcross][i % kAcross] = sums[i / kAcross][i % kAcross];
}

// c = a @ b, or c += a @ b. The result has `height` rows of `vectors`, a multiple of kAcross.
template <bool Add>
REGROW_INLINE void multiply(Scalars a, Vectors b, int64_t height, int64_t depth, int64_t vectors, Vectors c) {
    constexpr int kHighStrip = kRegisters * 3 / 4 / kAcross, kBoth = 12;  // a multiple of both heights
    for (int64_t v = 0; v < vectors; v += kAcross) {
        const auto strip = [&](auto rows, int64_t i) REGROW_INLINE_LAMBDA {
            multiply_strip<rows, Add>({a.data + i * a.down, a.down, a.across}, {b.data + v, b.stride}, depth,
                                      {c[i] + v, c.stride});
        };
        int64_t i = 0;
        for (; i < height / kBoth * kBoth; i += kHighStrip) strip(std::integral_constant<int, kHighStrip>{}, i);
        for (; i < height; i += kLowStrip) strip(std::integral_constant<int, kLowStrip>{}, i);
    }
}

}  // namespace
}  // namespace regrow::dense

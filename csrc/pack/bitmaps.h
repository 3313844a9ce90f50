// Single weights and blocks of 4 x 1 to and from their places in a dense row, a vector at a time.
#pragma once

#include "base/dtypes.h"

namespace regrow {
namespace {

// A bit for each place of the vector that starts at `column`.
REGROW_INLINE unsigned mask_at(const Bitmap& bitmap, unsigned column) {
    const uint8_t* const bytes = bitmap.mask + column / 8;
    return (kWidth > 8 ? bytes[0] | bytes[1] << 8 : bytes[0] >> column % 8) & ((1 << kWidth) - 1);
}

// `expand` moves the first elements to the places in `mask`, with zeros between. `compress` moves them back.
#if defined(__AVX512F__)
REGROW_INLINE Vec expand(Vec v, unsigned mask) { return _mm512_maskz_expand_ps(mask, v); }
REGROW_INLINE Vec compress(Vec v, unsigned mask) { return _mm512_maskz_compress_ps(mask, v); }
#elif defined(__AVX2__)
struct Moves {
    alignas(32) int32_t expanding[256][8] = {}, compressing[256][8] = {};  // by mask and place: whence, or -1

    constexpr Moves() {
        for (int mask = 0; mask < 256; ++mask) {
            for (int place = 0, count = 0; place < 8; ++place) {
                expanding[mask][place] = mask >> place & 1 ? count : -1;
                if (mask >> place & 1) compressing[mask][count++] = place;
            }
        }
    }
};
constexpr Moves kMoves;

REGROW_INLINE Vec expand(Vec v, unsigned mask) {
    const __m256i whence = *reinterpret_cast<const __m256i*>(kMoves.expanding[mask]);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(v, whence), Vec{}, Vec(whence));
}

REGROW_INLINE Vec compress(Vec v, unsigned mask) {
    return _mm256_permutevar8x32_ps(v, *reinterpret_cast<const __m256i*>(kMoves.compressing[mask]));
}
#else
REGROW_INLINE Vec expand(Vec v, unsigned mask) {
    Ints bits;
    Vec moved;
    for (int i = 0, count = 0; i < kWidth; count += mask >> i++ & 1) bits[i] = 1 << i, moved[i] = v[count];
    return (bits & int(mask)) != 0 ? moved : Vec{};
}

REGROW_INLINE Vec compress(Vec v, unsigned mask) {
    float moved[kWidth] = {};
    for (int i = 0, count = 0; i < kWidth; count += mask >> i++ & 1) moved[count] = v[i];
    return load(moved);
}
#endif

// Call `visit(column, weights)` for each vector of a bitmap's dense form, which has zeros where weights are absent.
template <class T, class Visit>
REGROW_INLINE void for_each_vector(const Pattern& pattern, const Bitmap& bitmap, const T* values, Visit visit) {
    const T* from = values + bitmap.origin;
    T last[kPanel + kWidth];
    if (bitmap.origin + bitmap.nnz + int64_t(kWidth) > pattern.nnz) {  // a whole vector is read for even one weight
        __builtin_memset(last, 0, sizeof last);
        from = static_cast<const T*>(__builtin_memcpy(last, from, bitmap.nnz * sizeof(T)));
    }
    REGROW_UNROLL
    for (int column = 0; column < kPanel; column += kWidth) {
        const unsigned mask = mask_at(bitmap, column);
        visit(column, expand(load(from), mask));
        from += __builtin_popcount(mask);
    }
}

// The reverse: write to `values` what `dense(column)` has in the places of a bitmap's weights.
template <class T, class Dense>
REGROW_INLINE void store_by_bitmap(const Bitmap& bitmap, Dense dense, T* values) {
    float picked[kPanel + kWidth];
    float* to = picked;
    REGROW_UNROLL
    for (int column = 0; column < kPanel; column += kWidth) {
        const unsigned mask = mask_at(bitmap, column);
        store(to, compress(dense(column), mask));
        to += __builtin_popcount(mask);
    }
    convert(picked, bitmap.nnz, values + bitmap.origin);
}

// The even or odd runs of `Unit` elements of `a`, then those of `b`.
template <int Unit, int Odd>
struct Alternate {
    static constexpr int at(int i) { return (i / Unit * 2 + Odd) * Unit + i % Unit; }
};

// From blocks of 4 outputs x B inputs, one after another, to a vector for each output. `interleave` undoes it.
template <int B>
REGROW_INLINE void by_output(Vec (&v)[4]) {
    REGROW_UNROLL
    for (int round = 0; round < 2; ++round) {
        const Vec mixed[4] = {shuffle<Alternate<B, 0>>(v[0], v[1]), shuffle<Alternate<B, 0>>(v[2], v[3]),
                              shuffle<Alternate<B, 1>>(v[0], v[1]), shuffle<Alternate<B, 1>>(v[2], v[3])};
        for (int i = 0; i < 4; ++i) v[i] = mixed[i];
    }
}

// `for_each_vector` for blocks of 4 x 1, as `visit(output, column, weights)`.
template <class T, class Visit>
REGROW_INLINE void for_each_column_vector(const Bitmap& bitmap, const T* values, Visit visit) {
    float blocks[4 * (kPanel + kWidth)];
    convert(values + 4 * bitmap.origin, 4 * bitmap.nnz, blocks);
    const float* from = blocks;
    for (int column = 0; column < kPanel; column += kWidth) {
        const unsigned mask = mask_at(bitmap, column);
        Vec v[4] = {load(from), load(from + kWidth), load(from + 2 * kWidth), load(from + 3 * kWidth)};
        by_output<1>(v);
        for (int output = 0; output < 4; ++output) visit(output, column, expand(v[output], mask));
        from += 4 * __builtin_popcount(mask);
    }
}

// `store_by_bitmap` for blocks of 4 x 1, from `dense(output, column)`.
template <class T, class Dense>
REGROW_INLINE void store_columns_by_bitmap(const Bitmap& bitmap, Dense dense, T* values) {
    float blocks[4 * (kPanel + kWidth)];
    float* to = blocks;
    for (int column = 0; column < kPanel; column += kWidth) {
        const unsigned mask = mask_at(bitmap, column);
        Vec v[4];
        for (int output = 0; output < 4; ++output) v[output] = compress(dense(output, column), mask);
        interleave(v);
        for (int i = 0; i < 4; ++i) store(to + i * kWidth, v[i]);
        to += 4 * __builtin_popcount(mask);
    }
    convert(blocks, 4 * bitmap.nnz, values + 4 * bitmap.origin);
}

}  // namespace
}  // namespace regrow

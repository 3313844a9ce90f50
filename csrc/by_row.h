// The forward pass for a few rows, as in generation. It reads `values` where they lie and needs no Index.
#pragma once

#include "lines.h"
#include "runtime.h"

namespace regrow {
namespace {

REGROW_INLINE float sum_of(Vec v) {
    const Vec twice = fold<1>(v, v);
    return finish_quad(fold<2>(twice, twice))[0];
}

// One row of blocks.
template <class T>
struct BlockRow {
    const int32_t* columns;
    const T* weights;
    int64_t count;
};

// The limit is the number of loads, so the columns come two at a time.
template <int... I>
REGROW_INLINE Vec pick(const float* x, const int32_t* columns, std::integer_sequence<int, I...>) {
    uint64_t pairs[kWidth / 2];
    REGROW_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
        __builtin_memcpy(pairs + i, columns + 2 * i, sizeof(uint64_t));
        asm("" : "+r"(pairs[i]));
    }
    return Vec{x[uint32_t(pairs[I / 2] >> I % 2 * 32)]...};
}

template <class T>
float singles_times(BlockRow<T> row, const float* x) {
    Vec sums{};
    int64_t n = 0;
    for (; n + kWidth <= row.count; n += kWidth)
        sums += load(row.weights + n) * pick(x, row.columns + n, std::make_integer_sequence<int, kWidth>{});
    float rest = 0;
    for (; n < row.count; ++n) rest += load(row.weights + n, 1)[0] * x[row.columns[n]];
    return sum_of(sums) + rest;
}

// For a pattern that is worth filling with zeros.
template <class T>
float lines_times(const Pattern& pattern, int64_t output, const T* values, const float* x) {
    const int64_t count = ceil_div(pattern.in_features, kBand);
    Vec sums[2] = {};
    for (int64_t i = 0; i < count; ++i) {
        for_each_vector(pattern, pattern.lines[output * count + i], values,
                        [&](int column, Vec v) { sums[column / kWidth % 2] += v * load(x + i * kBand + column); });
    }
    return sum_of(sums[0] + sums[1]);
}

// `x` holds each block of features repeated to fill a vector, if it is narrower.
template <int B, class T>
void blocks_times(BlockRow<T> row, const Vec* x, int64_t in_features, float* y) {
    constexpr int kAcross = ceil_div(B, kWidth), kSums = min(8, B * B / kWidth / kAcross);
    constexpr int kStrip = kSums * kAcross * kWidth;  // weights: some whole rows of a block
    for (int first = 0; first < B * B; first += kStrip) {
        Vec sums[kSums] = {};
        for (int64_t n = 0; n < row.count; ++n) {
            const int64_t column = row.columns[n], inside = in_features - column * B;
            const T* weights = row.weights + n * B * B + first;
            T clipped[kStrip];
            if (inside < B) {
                for (int i = 0; i < kStrip; ++i) clipped[i] = i % B < inside ? weights[i] : T{};
                weights = clipped;
            }
            for (int k = 0; k < kAcross; ++k) {
                const Vec features = x[column * kAcross + k];
                REGROW_UNROLL
                for (int i = 0; i < kSums; ++i) sums[i] += load(weights + (i * kAcross + k) * kWidth) * features;
            }
        }
        float terms[kSums * kWidth];
        REGROW_UNROLL
        for (int i = 0; i < kSums; ++i) store(terms + i * kWidth, sums[i]);
        REGROW_UNROLL
        for (int count = kSums * kWidth / 2; count >= kStrip / B; count /= 2) {
            for (int i = 0; i < count; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
        }
        __builtin_memcpy(y + first / B, terms, kStrip / B * sizeof(float));
    }
}

template <int B, class T>
void by_row(const Pattern& pattern, bool filled, const Operands& op, int threads) {
    constexpr int kCopies = B == 1 ? 1 : ceil_div(kWidth, B);  // of each block of x
    constexpr int kOutputs = 64;                               // of one task
    const int64_t inputs = pattern.in_features, padded = round_up(inputs, kBand), stride = padded * kCopies;
    const T* const values = static_cast<const T*>(op.values);
    float* const x = scratch(Scratch::shared, op.rows * stride);
    for (int64_t r = 0; r < op.rows; ++r) {
        float* const row = x + r * stride;
        convert(static_cast<const T*>(op.source) + r * inputs, inputs, row);
        zero(row + inputs, padded - inputs);
        for (int64_t i = padded / B * kCopies - 1; kCopies > 1 && i > 0; --i)
            __builtin_memcpy(row + i * B, row + i / kCopies * B, B * sizeof(float));
    }
    parallel_for(ceil_div(pattern.out_features, kOutputs), threads, [&](int64_t task) {
        const int64_t first = task * kOutputs, outputs = min(kOutputs, pattern.out_features - first);
        float y[kFewRows][kOutputs] = {}, bias[kOutputs] = {};
        for (int64_t i = 0; i < outputs; i += B) {
            const int32_t* const starts = pattern.row_starts + (first + i) / B;
            const BlockRow<T> row{pattern.columns + starts[0], values + int64_t(starts[0]) * B * B,
                                  starts[1] - starts[0]};
            for (int64_t r = 0; r < op.rows; ++r) {
                const float* const features = x + r * stride;
                if constexpr (B == 1) {
                    y[r][i] = filled ? lines_times(pattern, first + i, values, features) : singles_times(row, features);
                } else {
                    blocks_times<B>(row, reinterpret_cast<const Vec*>(features), inputs, y[r] + i);
                }
            }
        }
        if (op.bias) convert(static_cast<const T*>(op.bias) + first, outputs, bias);
        for (int64_t r = 0; r < op.rows; ++r) {
            for (int i = 0; i < kOutputs; ++i) y[r][i] += bias[i];
            convert(y[r], outputs, static_cast<T*>(op.product) + r * pattern.out_features + first);
        }
    });
}

void by_row(const Pattern& pattern, bool filled, const Operands& op, int threads) {
    with_constant<1, 4, 8, 16, 32, 64>(pattern.block, [&](auto block) {
        with_type(op.dtype,
                  [&](auto type) { by_row<decltype(block)::value, decltype(type)>(pattern, filled, op, threads); });
    });
}

}  // namespace
}  // namespace regrow

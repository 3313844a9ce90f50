// The forward pass for a row or two, as in generation. It reads `values` where they lie and needs no Index.
#pragma once

#include "dtypes.h"
#include "runtime.h"

namespace regrow {
namespace {

struct BlockRow {
    const int32_t* columns;
    const float* weights;
    int64_t count;
};

float single_weights_times(BlockRow row, const float* x) {
    float sum[4] = {};
    int64_t n = 0;
    for (; n + 4 <= row.count; n += 4) {
        REGROW_UNROLL
        for (int k = 0; k < 4; ++k) {
            sum[k] += row.weights[n + k] * x[row.columns[n + k]];
            asm("" : "+r"(x));  // the vectoriser only makes this slower
        }
    }
    for (; n < row.count; ++n) sum[0] += row.weights[n] * x[row.columns[n]];
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

// `x` holds each block of features repeated to fill a vector, if it is narrower.
template <int B>
void blocks_times(BlockRow row, const Vec* x, int64_t in_features, float* y) {
    constexpr int kAcross = ceil_div(B, kWidth), kCount = B * B / kWidth;
    Vec sum[kCount] = {};
    for (int64_t n = 0; n < row.count; ++n) {
        const int64_t column = row.columns[n], inside = in_features - column * B;
        const float* weights = row.weights + n * B * B;
        float clipped[B * B];
        if (inside < B) {
            for (int i = 0; i < B * B; ++i) clipped[i] = i % B < inside ? weights[i] : 0;
            weights = clipped;
        }
        REGROW_UNROLL
        for (int i = 0; i < kCount; ++i) sum[i] += load(weights + i * kWidth) * x[column * kAcross + i % kAcross];
    }
    float terms[B * B];
    __builtin_memcpy(terms, sum, sizeof terms);
    REGROW_UNROLL
    for (int count = B * B / 2; count >= B; count /= 2) {
        for (int i = 0; i < count; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
    }
    __builtin_memcpy(y, terms, B * sizeof(float));
}

// The same as floats, in this thread's scratch if they need converting.
const float* as_floats(Dtype dtype, const void* array, int64_t begin, int64_t count) {
    if (dtype == Dtype::float32) return static_cast<const float*>(array) + begin;
    float* const floats = scratch(Scratch::local, count);
    with_type(dtype, [&](auto type) { convert(static_cast<const decltype(type)*>(array) + begin, count, floats); });
    return floats;
}

template <int B>
void by_row(const Pattern& pattern, const Operands& op, int threads) {
    constexpr int kSpan = B == 1 ? 1 : max(B, kWidth);  // floats for each block of x
    constexpr int kBand = 64;                           // outputs of one task
    const int64_t width = ceil_div(pattern.in_features, B), stride = round_up(width * kSpan, kWidth);
    float* const x = scratch(Scratch::shared, op.rows * stride);
    for (int64_t r = 0; r < op.rows; ++r) {
        const float* const from = as_floats(op.dtype, op.source, r * pattern.in_features, pattern.in_features);
        for (int64_t i = 0; i < width * kSpan; ++i) {
            const int64_t feature = i / kSpan * B + i % B;
            x[r * stride + i] = feature < pattern.in_features ? from[feature] : 0;
        }
    }
    parallel_for(ceil_div(pattern.out_features, kBand), threads, [&](int64_t band) {
        const int64_t first = band * kBand, outputs = min(kBand, pattern.out_features - first);
        const int32_t* const starts = pattern.row_starts + first / B;
        const int64_t begin = starts[0], end = starts[ceil_div(outputs, B)];
        const float* const weights = as_floats(op.dtype, op.values, begin * B * B, (end - begin) * B * B);
        for (int64_t r = 0; r < op.rows; ++r) {
            float y[kBand] = {};
            for (int64_t i = 0; i * B < outputs; ++i) {
                const BlockRow row{pattern.columns + starts[i], weights + (starts[i] - begin) * B * B,
                                   starts[i + 1] - starts[i]};
                if constexpr (B == 1) {
                    y[i] = single_weights_times(row, x + r * stride);
                } else {
                    blocks_times<B>(row, reinterpret_cast<const Vec*>(x + r * stride), pattern.in_features, y + i * B);
                }
            }
            with_type(op.dtype, [&](auto type) {
                using T = decltype(type);
                float bias[kBand] = {};
                if (op.bias) convert(static_cast<const T*>(op.bias) + first, outputs, bias);
                for (int i = 0; i < kBand; ++i) y[i] += bias[i];
                convert(y, outputs, static_cast<T*>(op.product) + r * pattern.out_features + first);
            });
        }
    });
}

}  // namespace
}  // namespace regrow

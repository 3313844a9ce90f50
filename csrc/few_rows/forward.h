// The forward pass for a few rows, as in generation. It reads `values` where they lie and needs no Index.
#pragma once

#include "base/dtypes.h"
#include "base/runtime.h"

namespace regrow {
namespace {

// A spread row of the input is floats up to a whole panel, with each block repeated to fill a vector if it is narrower.
constexpr int spread_copies(int block) { return block == 1 ? 1 : ceil_div(kWidth, block); }
constexpr int64_t spread_size(int block, int64_t features) { return round_up(features, kPanel) * spread_copies(block); }

// Kernels that take several rows at once are compiled for 1, 2 and 4. Zeros make up the number.
constexpr int64_t padded_rows(int64_t rows) { return rows > 2 ? kFewRows : rows; }

template <int B, class T>
void spread(const T* from, int64_t rows, int64_t features, float* to) {
    constexpr int kCopies = spread_copies(B);
    const int64_t size = spread_size(B, features);
    zero(to + rows * size, (padded_rows(rows) - rows) * size);
    for (int64_t r = 0; r < rows; ++r, from += features, to += size) {
        convert(from, features, to);
        zero(to + features, size / kCopies - features);
        for (int64_t i = size / B - 1; kCopies > 1 && i > 0; --i)
            __builtin_memcpy(to + i * B, to + i / kCopies * B, B * sizeof(float));
    }
}

// One row of blocks.
template <class T>
struct BlockRow {
    const int32_t* columns;
    T* weights;
    int64_t nnz;

    BlockRow(const Pattern& pattern, T* values, int64_t row)
        : columns(pattern.columns + pattern.row_starts[row]),
          weights(values + int64_t(pattern.row_starts[row]) * pattern.block.outputs * pattern.block.inputs),
          nnz(pattern.row_starts[row + 1] - pattern.row_starts[row]) {}
};

// The limit is the number of loads, so the columns come two at a time.
template <int... I>
REGROW_INLINE Vec pick(const float* x, const int32_t* columns, std::integer_sequence<int, I...>) {
    uint64_t pairs[kWidth / 2];
    REGROW_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) {
        __builtin_memcpy(pairs + i, columns + 2 * i, sizeof(uint64_t));
        pairs[i] = held(pairs[i]);
    }
    return Vec{x[uint32_t(pairs[I / 2] >> I % 2 * 32)]...};
}

REGROW_INLINE Vec pick(const float* x, const int32_t* columns) {
    return pick(x, columns, std::make_integer_sequence<int, kWidth>{});
}

template <class T>
float unstructured_spmv(BlockRow<const T> row, const float* x) {
    if (row.nnz < kWidth) {
        float sum = 0;
        for (int64_t n = 0; n < row.nnz; ++n) sum += load(row.weights + n, 1)[0] * x[row.columns[n]];
        return sum;
    }
    // The first vector overlaps the second, unless the count is a multiple of the width.
    const int lead = (row.nnz - 1) % kWidth + 1;
    Ints lanes;
    for (int i = 0; i < kWidth; ++i) lanes[i] = i;
    Vec sums = lanes < lead ? load(row.weights) * pick(x, row.columns) : Vec{};
    for (int64_t n = lead; n < row.nnz; n += kWidth) sums += load(row.weights + n) * pick(x, row.columns + n);
    return sum_of(sums);
}

// One quarter of a vector, with each float four times.
template <int Quarter>
struct Stretch {
    static constexpr int at(int i) { return Quarter * kWidth / 4 + i / 4; }
};

// For blocks of 4 x 1. Each picked input serves four outputs.
template <class T>
void column_spmv(BlockRow<const T> row, const float* x, float* y) {
    Vec sums[4] = {};
    int64_t n = 0;
    for (; n + kWidth <= row.nnz; n += kWidth) {
        const Vec v = pick(x, row.columns + n);
        const Vec inputs[4] = {shuffle<Stretch<0>>(v, v), shuffle<Stretch<1>>(v, v), shuffle<Stretch<2>>(v, v),
                               shuffle<Stretch<3>>(v, v)};
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += load(row.weights + 4 * n + i * kWidth) * inputs[i];
    }
    Quad total = finish_quad((sums[0] + sums[1]) + (sums[2] + sums[3]));
    for (; n < row.nnz; ++n) total += load_quad(row.weights + 4 * n) * x[row.columns[n]];
    __builtin_memcpy(y, &total, sizeof total);
}

// `x` is a spread row.
template <int B, class T>
void block_spmv(BlockRow<const T> row, const Vec* x, int64_t in_features, float* y) {
    constexpr int kAcross = ceil_div(B, kWidth), kSums = min(8, B * B / kWidth / kAcross);
    constexpr int kStrip = kSums * kAcross * kWidth;  // weights: some whole rows of a block
    for (int first = 0; first < B * B; first += kStrip) {
        Vec sums[kSums] = {};
        for (int64_t n = 0; n < row.nnz; ++n) {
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

constexpr int kTaskOutputs = 64;

// Call `run(outputs, y)` for each task of a forward pass on up to `Rows` rows. It leaves their sums in `y`,
// kTaskOutputs apart.
template <class T, int Rows, class Run>
void for_each_task(const Pattern& pattern, const Operands& op, int threads, Run run) {
    parallel_for(ceil_div(pattern.out_features, kTaskOutputs), threads, [&](int64_t task) {
        const Range outputs{task * kTaskOutputs, min((task + 1) * kTaskOutputs, pattern.out_features)};
        alignas(Vec) float y[Rows * kTaskOutputs], bias[kTaskOutputs] = {};
        run(outputs, y);
        if (op.bias) convert(static_cast<const T*>(op.bias) + outputs.begin, outputs.size(), bias);
        for (int64_t r = 0; r < op.rows; ++r) {
            for (int i = 0; i < outputs.size(); ++i) y[r * kTaskOutputs + i] += bias[i];
            convert(y + r * kTaskOutputs, outputs.size(),
                    static_cast<T*>(op.product) + r * pattern.out_features + outputs.begin);
        }
    });
}

// A block has H outputs and B inputs.
template <int H, int B, class T>
void few_rows_forward(const Pattern& pattern, const Operands& op, int threads) {
    const int64_t inputs = pattern.in_features, stride = spread_size(B, inputs);
    float* const x = scratch(Scratch::shared, padded_rows(op.rows) * stride);
    spread<B>(static_cast<const T*>(op.source), op.rows, inputs, x);
    for_each_task<T, kFewRows>(pattern, op, threads, [&](Range outputs, float* y) {
        for (int64_t i = 0; i < outputs.size(); i += H) {
            const BlockRow row(pattern, static_cast<const T*>(op.values), (outputs.begin + i) / H);
            for (int64_t r = 0; r < op.rows; ++r) {
                const float* const features = x + r * stride;
                if constexpr (H == 1) {
                    y[r * kTaskOutputs + i] = unstructured_spmv(row, features);
                } else if constexpr (B == 1) {
                    column_spmv(row, features, y + r * kTaskOutputs + i);
                } else {
                    block_spmv<B>(row, reinterpret_cast<const Vec*>(features), inputs, y + r * kTaskOutputs + i);
                }
            }
        }
    });
}

// Call `run(outputs, inputs)` with a block's sides as constants.
template <class Run>
REGROW_INLINE void with_block(Shape block, Run run) {
    if (block.outputs != block.inputs) return run(std::integral_constant<int, 4>{}, std::integral_constant<int, 1>{});
    with_constant<1, 4, 8, 16, 32, 64>(block.inputs, [&](auto side) { run(side, side); });
}

void few_rows_forward(const Pattern& pattern, const Operands& op, int threads) {
    with_block(pattern.block, [&](auto outputs, auto inputs) {
        with_type(op.dtype, [&](auto type) {
            few_rows_forward<decltype(outputs)::value, decltype(inputs)::value, decltype(type)>(pattern, op, threads);
        });
    });
}

}  // namespace
}  // namespace regrow

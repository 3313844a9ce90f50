// The backward pass for a few rows. Like the forward one, it reads and writes the weights where they lie.
#pragma once

#include "few_rows/forward.h"

namespace regrow {
namespace {

// The dense operands of one row of blocks, for R rows of the batch. `x` and its gradient `sums` are spread rows.
template <int B, int R>
struct RowOperands {
    float grad[R][B];
    const float* x[R];
    float* sums[R];
};

template <int R, class T>
void unstructured_input_gradient(BlockRow<const T> row, const RowOperands<1, R>& operands) {
    const RowOperands<1, R> m = operands;  // a copy, which the sums cannot overlap
    _Pragma("GCC unroll 4") for (int64_t n = 0; n < row.nnz; ++n) {
        const float weight = load(row.weights + n, 1)[0];
        const int64_t column = row.columns[n];
        for (int r = 0; r < R; ++r) m.sums[r][column] += weight * m.grad[r][0];
    }
}

template <int R, class T>
void unstructured_sddmm(BlockRow<T> row, const RowOperands<1, R>& operands) {
    const RowOperands<1, R> m = operands;
    const auto sddmm = [&](const int32_t* columns) REGROW_INLINE_LAMBDA {
        Vec sum = pick(m.x[0], columns) * m.grad[0][0];
        for (int r = 1; r < R; ++r) sum += pick(m.x[r], columns) * m.grad[r][0];
        return sum;
    };
    if (row.nnz < kWidth) {
        int32_t columns[kWidth] = {};
        for (int64_t n = 0; n < row.nnz; ++n) columns[n] = row.columns[n];
        return store(row.weights, sddmm(columns), row.nnz);
    }
    for (int64_t n = 0; n < row.nnz; n += kWidth) {
        const int64_t first = min(n, row.nnz - kWidth);  // the last may overlap the one before
        store(row.weights + first, sddmm(row.columns + first));
    }
}

// For blocks of 4 x 1.
template <int R, class T>
void column_backward(const Pattern& pattern, int64_t row, const RowOperands<4, R>& m, const T* values, T* grad_values) {
    typedef int32_t Lanes __attribute__((vector_size(16)));
    const Lanes inside = Lanes{0, 1, 2, 3} < int(min(4, pattern.out_features - row * 4));
    Quad grad[R];
    for (int r = 0; r < R; ++r) grad[r] = load_quad(m.grad[r]);
    for (int64_t n = pattern.row_starts[row], end = pattern.row_starts[row + 1]; n < end; ++n) {
        const int64_t column = pattern.columns[n];
        if (values) {
            const Quad weights = inside ? load_quad(values + 4 * n) : Quad{};
            for (int r = 0; r < R; ++r) {
                const Quad terms = weights * grad[r];
                m.sums[r][column] += (terms[0] + terms[2]) + (terms[1] + terms[3]);
            }
        }
        if (grad_values) {
            Quad sum = grad[0] * m.x[0][column];
            for (int r = 1; r < R; ++r) sum += grad[r] * m.x[r][column];
            sum = inside ? sum : Quad{};
            store(grad_values + 4 * n, Vec{sum[0], sum[1], sum[2], sum[3]}, 4);
        }
    }
}

// Zero what a block has past its first `height` rows and `width` columns.
template <class T>
__attribute__((noinline)) void clip_block(T* block, int side, int64_t height, int64_t width) {
    for (int i = 0; i < side; ++i) {
        for (int64_t j = i < height ? width : 0; j < side; ++j) block[i * side + j] = T{};
    }
}

// A block is `kDown` strips of `kAcross` vectors. A strip is one row of it, or as many as fill a vector.
template <int B, int R, class T>
void block_backward(const Pattern& pattern, int64_t row, const RowOperands<B, R>& m, const T* values, T* grad_values) {
    constexpr int kAcross = ceil_div(B, kWidth), kDown = B / spread_copies(B);
    alignas(Vec) float lanes[R][kDown * kWidth];  // for each weight of a strip, the gradient of its output
    for (int r = 0; r < R; ++r) {
        for (int i = 0; i < kDown * kWidth; ++i) lanes[r][i] = m.grad[r][i / min(B, kWidth)];
    }
    const auto grad = [&](int r, int strip) REGROW_INLINE_LAMBDA { return load(lanes[r] + strip * kWidth); };
    const int64_t height = pattern.out_features - row * B;
    for (int64_t n = pattern.row_starts[row], end = pattern.row_starts[row + 1]; n < end; ++n) {
        const int64_t column = pattern.columns[n], width = pattern.in_features - column * B;
        const bool clipped = min(height, width) < B;
        T inside[B * B];
        const T* weights = values ? values + n * B * B : nullptr;
        if (weights && clipped) {
            weights = static_cast<const T*>(__builtin_memcpy(inside, weights, sizeof inside));
            clip_block(inside, B, height, width);
        }
        REGROW_ROLLED
        for (int k = 0; k < kAcross; ++k) {
            const int64_t at = (column * kAcross + k) * kWidth;
            if (weights) {
                Vec sums[R] = {};
                for (int i = 0; i < kDown; ++i) {
                    const Vec strip = load(weights + (i * kAcross + k) * kWidth);
                    for (int r = 0; r < R; ++r) sums[r] += strip * grad(r, i);
                }
                for (int r = 0; r < R; ++r) store(m.sums[r] + at, load(m.sums[r] + at) + sums[r]);
            }
            if (grad_values) {
                Vec x[R];
                for (int r = 0; r < R; ++r) x[r] = load(m.x[r] + at);
                for (int i = 0; i < kDown; ++i) {
                    Vec sum = x[0] * grad(0, i);
                    for (int r = 1; r < R; ++r) sum += x[r] * grad(r, i);
                    store(grad_values + n * B * B + (i * kAcross + k) * kWidth, sum);
                }
            }
        }
        if (grad_values && clipped) clip_block(grad_values + n * B * B, B, height, width);
    }
}

// From sums in the form of a spread row to the features of an output.
template <int B, class T>
void collapse(float* sums, int64_t features, T* to) {
    constexpr int kCopies = spread_copies(B);
    for (int64_t i = 0; kCopies > 1 && i < features; ++i) {
        float sum = 0;
        for (int copy = 0; copy < kCopies; ++copy) sum += sums[(i / B * kCopies + copy) * B + i % B];
        sums[i] = sum;
    }
    convert(sums, features, to);
}

// It overwrites the first row of `from`.
template <class T>
void sum_rows(float* from, int64_t rows, int64_t features, T* to) {
    add_groups(from, rows, features, {0, features});
    convert(from, features, to);
}

// A block has H outputs and B inputs.
template <int H, int B, int R, class T>
void few_rows_backward(const Pattern& pattern, const Operands& op, int threads) {
    const int64_t inputs = pattern.in_features, outputs = pattern.out_features;
    const int64_t stride = spread_size(B, inputs), size = R * stride;
    // The groups are of outputs. Each has its own sums, which should cost little beside its weights.
    const int64_t groups = max(1, min(pattern.nnz * H * B / (16 * stride), kMaxGroups));
    float* const x = scratch(Scratch::shared, (1 + groups) * size + R * outputs);
    float *const sums = x + size, *const grad = sums + groups * size;
    const T* const values = op.product ? static_cast<const T*>(op.values) : nullptr;
    T* const grad_values = static_cast<T*>(op.grad_values);
    spread<B>(static_cast<const T*>(op.activations), op.rows, inputs, x);
    convert(static_cast<const T*>(op.source), op.rows * outputs, grad);
    zero(grad + op.rows * outputs, (R - op.rows) * outputs);

    parallel_for(groups, threads, [&](int64_t group) {
        RowOperands<H, R> m;
        for (int r = 0; r < R; ++r) m.x[r] = x + r * stride, m.sums[r] = sums + group * size + r * stride;
        zero(m.sums[0], size);
        const Range rows = share(ceil_div(outputs, H), groups, group);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
            for (int r = 0; r < R; ++r) {
                for (int i = 0; i < H; ++i) m.grad[r][i] = row * H + i < outputs ? grad[r * outputs + row * H + i] : 0;
            }
            if constexpr (B > 1) {
                block_backward(pattern, row, m, values, grad_values);
            } else if constexpr (H > 1) {
                column_backward(pattern, row, m, values, grad_values);
            } else {
                if (values) unstructured_input_gradient(BlockRow(pattern, values, row), m);
                if (grad_values) unstructured_sddmm(BlockRow(pattern, grad_values, row), m);
            }
        }
    });
    if (op.product) {
        add_groups(sums, groups, size, {0, size});
        for (int r = 0; r < op.rows; ++r)
            collapse<B>(sums + r * stride, inputs, static_cast<T*>(op.product) + r * inputs);
    }
    if (op.grad_bias) sum_rows(grad, op.rows, outputs, static_cast<T*>(op.grad_bias));
}

void few_rows_backward(const Pattern& pattern, const Operands& op, int threads) {
    with_block(pattern.block, [&](auto outputs, auto inputs) {
        with_constant<1, 2, kFewRows>(padded_rows(op.rows), [&](auto rows) {
            with_type(op.dtype, [&](auto type) {
                few_rows_backward<decltype(outputs)::value, decltype(inputs)::value, decltype(rows)::value,
                                  decltype(type)>(pattern, op, threads);
            });
        });
    });
}

}  // namespace
}  // namespace regrow

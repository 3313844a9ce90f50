// Both passes for a few rows, on a pattern that is worth filling with zeros. The weights go by strip after strip, once
// and in the order of `values`, and each vector of them serves several rows.
#pragma once

#include "few_rows/backward.h"
#include "pack/strip.h"

namespace regrow {
namespace {

// With 4 lanes no instruction fills out a vector, and the other kernels are always quicker.
constexpr int kFilledRows = kWidth > 4 ? 7 * kWidth / 2 : 0;
constexpr int kRowsAtOnce = kRegisters / 8;  // that have their outputs' sums in registers together

// From rows to `[vectors of features][stride]`, with zeros for the rows and features that are not there.
template <class T>
void stack(const T* from, int64_t rows, int64_t features, int64_t stride, Vec* to) {
    for (int64_t column = 0; column < features; column += kWidth) {
        for (int64_t r = 0; r < stride; ++r)
            *to++ = r < rows ? load_up_to(from + r * features + column, features - column) : Vec{};
    }
}

template <class T>
void unstack(const Vec* from, int64_t rows, int64_t features, T* to) {
    for (int64_t column = 0; column < features; column += kWidth) {
        for (int64_t r = 0; r < rows; ++r) store_up_to(to + r * features + column, *from++, features - column);
    }
}

// What `Runs::prefetch` takes, for the runs to fetch `array` from element `first` on, which may be past its end.
template <int H, int B, class T>
uintptr_t distance(Runs<H, B, const T> weights, const T* array, int64_t first) {
    return uintptr_t(array) + first * sizeof(T) - uintptr_t(weights.at[0]);
}

template <int R, int H, int B, class T>
void strip_spmm(const Strip<H, B>& strip, Runs<H, B, const T> weights, uintptr_t ahead, const Vec* x, int64_t stride,
                float* y) {
    Vec sums[R][4] = {};
    strip.walk([&](const unsigned* masks) REGROW_INLINE_LAMBDA {
        Vec w[4];
        weights.template prefetch<false>(ahead);
        weights.read(masks, w);
        REGROW_UNROLL
        for (int r = 0; r < R; ++r) {
            const Vec features = held(x[r]);
            for (int i = 0; i < 4; ++i) sums[r][i] += w[i] * features;
        }
        x += stride;
    });
    REGROW_UNROLL
    for (int r = 0; r < R; ++r) *reinterpret_cast<Quad*>(y + r * kTaskOutputs) = finish_quad(fold_all<4>(sums[r]));
}

template <int H, int B, class T>
void filled_forward(const Pattern& pattern, const Operands& op, int threads) {
    const int64_t stride = round_up(op.rows, min(padded_rows(op.rows), kRowsAtOnce));
    const T* const values = static_cast<const T*>(op.values);
    Vec* const x = reinterpret_cast<Vec*>(scratch(Scratch::shared, round_up(pattern.in_features, kWidth) * stride));
    stack(static_cast<const T*>(op.source), op.rows, pattern.in_features, stride, x);
    for_each_task<T, kFilledRows>(pattern, op, threads, [&](Range outputs, float* y) {
        float* const spare = scratch(Scratch::local, Strip<H, B>::room(pattern));
        for (int64_t i = 0; i < outputs.size(); i += 4) {
            const Strip<H, B> strip(pattern, outputs.begin + i);
            const Runs weights = strip.weights(values, spare);
            const uintptr_t ahead = distance(weights, values, strip.ahead());
            for (int64_t r = 0; r < op.rows; r += kRowsAtOnce) {
                with_constant<1, 2, 4>(min(padded_rows(op.rows - r), kRowsAtOnce), [&](auto rows) {
                    if constexpr (rows <= kRowsAtOnce)
                        strip_spmm<rows>(strip, weights, ahead, x + r, stride, y + r * kTaskOutputs + i);
                });
            }
        }
    });
}

// The operands of one strip's backward pass, but for the weights. `x` and its gradient `sums` are stacked.
struct StripOperands {
    const Vec* x;
    Vec* sums;
    uintptr_t weights_ahead, gradients_ahead;
    float grad[max(kFilledRows, 1)][4];
};

// Both gradients, which share their loads.
template <int H, int B, class T, class Rows>
void strip_backward(const Strip<H, B>& strip, Runs<H, B, const T> weights, Runs<H, B, float> gradients,
                    const StripOperands& m, Rows rows) {
    const uintptr_t weights_ahead = m.weights_ahead, gradients_ahead = m.gradients_ahead;
    const Vec* x = m.x;
    Vec* sums = m.sums;
    strip.walk([&](const unsigned* masks) REGROW_INLINE_LAMBDA {
        Vec w[4], terms[4] = {};
        weights.template prefetch<false>(weights_ahead);
        weights.template prefetch<true>(gradients_ahead);
        weights.read(masks, w);
        for (int64_t r = 0; r < rows; ++r) {
            const Vec features = held(*x++);
            Vec sum = *sums;
            for (int i = 0; i < 4; ++i) {
                const Vec grad = held(repeat<1>(&m.grad[r][i]));
                sum += w[i] * grad;
                terms[i] += features * grad;
            }
            *sums++ = sum;
        }
        gradients.write(masks, terms);
    });
}

template <int H, int B, class T>
void filled_backward(const Pattern& pattern, const Operands& op, int threads) {
    const int64_t inputs = pattern.in_features, outputs = pattern.out_features, room = Strip<H, B>::room(pattern);
    const int64_t size = round_up(inputs, kWidth) * op.rows;
    // The groups are of outputs. Each has its own sums, which should cost little beside its weights.
    const int64_t tasks = ceil_div(outputs, kTaskOutputs), groups = min(tasks, kMaxGroups);
    float* const x = scratch(Scratch::shared, (1 + groups) * size + op.rows * outputs);
    float *const sums = x + size, *const grad = sums + groups * size;
    const T* const values = static_cast<const T*>(op.values);
    T* const grad_values = static_cast<T*>(op.grad_values);
    stack(static_cast<const T*>(op.activations), op.rows, inputs, op.rows, reinterpret_cast<Vec*>(x));
    convert(static_cast<const T*>(op.source), op.rows * outputs, grad);

    parallel_for(groups, threads, [&](int64_t group) {
        float *const spare = scratch(Scratch::local, 2 * room), *const picked = spare + room;
        StripOperands m{reinterpret_cast<const Vec*>(x), reinterpret_cast<Vec*>(sums + group * size), 0, 0, {}};
        zero(m.sums, size);
        const Range own = share(tasks, groups, group);
        for (int64_t first = own.begin * kTaskOutputs; first < min(own.end * kTaskOutputs, outputs); first += 4) {
            for (int64_t r = 0; r < op.rows; ++r) {
                for (int i = 0; i < 4; ++i) m.grad[r][i] = first + i < outputs ? grad[r * outputs + first + i] : 0;
            }
            const Strip<H, B> strip(pattern, first);
            const Runs weights = strip.weights(values, spare);
            m.weights_ahead = distance(weights, values, strip.ahead());
            m.gradients_ahead = grad_values ? distance<H, B, T>(weights, grad_values, strip.ahead()) : 0;
            const auto run = [&](auto rows) { strip_backward(strip, weights, strip.gradients(picked), m, rows); };
            op.rows == 1 ? run(std::integral_constant<int, 1>{}) : run(op.rows);
            if (grad_values) strip.store_gradients(picked, grad_values);
        }
    });
    if (op.product) {
        add_groups(sums, groups, size, {0, size});
        unstack(reinterpret_cast<const Vec*>(sums), op.rows, inputs, static_cast<T*>(op.product));
    }
    if (op.grad_bias) sum_rows(grad, op.rows, outputs, static_cast<T*>(op.grad_bias));
}

// For 1 to kFilledRows rows, and a pattern with bitmaps.
void filled(const Pattern& pattern, bool backward, const Operands& op, int threads) {
    with_block(pattern.block, [&](auto outputs, auto inputs) {
        constexpr int H = decltype(outputs)::value == 4 ? 4 : 1, B = H == 4 ? decltype(inputs)::value : 1;
        if constexpr (kFilledRows > 0) {
            with_type(op.dtype, [&](auto type) {
                using T = decltype(type);
                (backward ? filled_backward<H, B, T> : filled_forward<H, B, T>)(pattern, op, threads);
            });
        }
    });
}

}  // namespace
}  // namespace regrow

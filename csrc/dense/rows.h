// What is done to each token on its own: the residual sum with its dropout and norm, and activations.
#pragma once

#include "base/dtypes.h"
#include "base/runtime.h"
#include "dense/dropout.h"

namespace regrow::dense {
namespace {

constexpr int64_t kTaskElements = 1 << 15;  // about the least that is worth a thread

// Call `visit(at, count)` for each vector of so many elements. Only the last may be short.
template <class Visit>
REGROW_INLINE void for_each_vector(int64_t size, Visit visit) {
    int64_t at = 0;
    for (; at + kWidth <= size; at += kWidth) visit(at, kWidth);
    if (at < size) visit(at, size - at);
}

// Puts a row less its mean in `centred`, with zeros up to a whole vector. Returns one over its standard deviation.
// An RMS norm takes the mean for 0.
template <class T>
REGROW_INLINE float centre(const T* row, const AddNorm& op, float* centred) {
    const int64_t width = op.width;
    Vec total{}, squares{};
    if (op.centres)
        for_each_vector(width, [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA { total += load(row + at, count); });
    const float mean = sum_of(total) / width;
    for_each_vector(width, [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
        const Vec v = Ints(lane_numbers()) < int32_t(count) ? load(row + at, count) - mean : Vec{};
        store(centred + at, v);
        squares += v * v;
    });
    return 1 / __builtin_sqrtf(sum_of(squares) / width + op.epsilon);
}

// to = x + dropout(branch), for one row. `x` may be null.
template <class From, class To>
void add_dropped(const Dropper dropper, int64_t row, int64_t width, const To* x, const From* branch, To* to) {
    const Bits start = dropper.start_of(row) + lane_numbers();
    for_each_vector(width, [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
        const int64_t place = row * width + at;
        Vec v = load(branch + place, count);
        if (dropper.drops()) v *= dropper.factors(start + uint32_t(at));
        store(to + place, x ? load(x + place, count) + v : v, count);
    });
}

template <class T>
void add_norm_rows(const AddNorm op, Range rows) {
    const T* const x = static_cast<const T*>(op.x);
    T* const sum = static_cast<T*>(op.sum);
    float* const centred = scratch(Scratch::local, round_up(op.width, kWidth));
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        with_type(op.branch_dtype, [&](auto type) {
            const auto* const branch = static_cast<const decltype(type)*>(op.branch);
            if (branch) add_dropped(Dropper(op.dropout), row, op.width, x, branch, sum);
        });
        if (!op.weight) continue;
        const float scale = centre((op.branch ? sum : x) + row * op.width, op, centred);
        with_type(op.normed_dtype, [&](auto type) REGROW_INLINE_LAMBDA {
            auto* const normed = static_cast<decltype(type)*>(op.normed) + row * op.width;
            for_each_vector(op.width, [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
                const Vec v = load(centred + at) * scale * load(op.weight + at, count);
                store(normed + at, op.bias ? v + load(op.bias + at, count) : v, count);
            });
        });
    }
}

void add_norm(const AddNorm& op, int threads) {
    const int64_t tasks = min(op.rows, ceil_div(op.rows * op.width, kTaskElements));
    with_type(op.dtype, [&](auto type) {
        parallel_for(tasks, threads, [&](int64_t i) { add_norm_rows<decltype(type)>(op, share(op.rows, tasks, i)); });
    });
}

// The gradients of the weight and the bias are added to `sums`, each padded to whole vectors.
template <class T>
void add_norm_backward_rows(const AddNorm op, const AddNormGradients grads, Range rows, float* sums) {
    const int64_t width = op.width, padded = round_up(width, kWidth);
    const T* const grad_sum = static_cast<const T*>(grads.grad_sum);
    T* const grad_x = static_cast<T*>(grads.grad_x);
    float *const centred = scratch(Scratch::local, 2 * padded), *const weighted = centred + padded;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t start = row * width;
        const float scale = centre(static_cast<const T*>(op.x) + start, op, centred);
        Vec total{}, along{};
        with_type(op.normed_dtype, [&](auto type) REGROW_INLINE_LAMBDA {
            const auto* const grad = static_cast<const decltype(type)*>(grads.grad_normed) + start;
            for_each_vector(width, [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
                const Vec g = load(grad + at, count), standard = load(centred + at) * scale;
                store(sums + at, load(sums + at) + g * standard);
                store(sums + padded + at, load(sums + padded + at) + g);
                const Vec v = g * load(op.weight + at, count);
                store(weighted + at, v);
                total += v;
                along += v * standard;
            });
        });
        const float mean = op.centres ? sum_of(total) / width : 0, slope = sum_of(along) / width * scale;
        for_each_vector(width, [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
            const Vec v = (load(weighted + at) - mean - load(centred + at) * slope) * scale;
            store(grad_x + start + at, grad_sum ? v + load(grad_sum + start + at, count) : v, count);
        });
        with_type(op.branch_dtype, [&](auto type) {
            auto* const to = static_cast<decltype(type)*>(grads.grad_branch);
            if (to) add_dropped<T, decltype(type)>(Dropper(op.dropout), row, width, nullptr, grad_x, to);
        });
    }
}

// `op.x` is the sum that was normed.
void add_norm_backward(const AddNorm& op, const AddNormGradients& grads, int threads) {
    constexpr int64_t kMostGroups = 64;
    const int64_t groups = max(1, min(kMostGroups, min(op.rows, op.rows * op.width / kTaskElements)));
    const int64_t padded = round_up(op.width, kWidth);
    float* const sums = scratch(Scratch::shared, groups * 2 * padded);
    zero(sums, groups * 2 * padded);
    with_type(op.dtype, [&](auto type) {
        parallel_for(groups, threads, [&](int64_t i) {
            add_norm_backward_rows<decltype(type)>(op, grads, share(op.rows, groups, i), sums + i * 2 * padded);
        });
    });
    add_groups(sums, groups, 2 * padded, {0, 2 * padded});
    convert(sums, op.width, grads.grad_weight);
    convert(sums + padded, op.width, grads.grad_bias);
}

template <Activation Kind, class T>
void activate_some(const T* x, const T* grad, int64_t size, T* result) {
    int64_t at = 0;
    for (; at + kBatchVectors * kWidth <= size; at += kBatchVectors * kWidth) {
        const Batch v = load_batch(x + at);
        store_batch(result + at, grad ? activated_backward<Kind>(load_batch(grad + at), v) : activated<Kind>(v));
    }
    for (; at < size; at += kWidth) {
        const int64_t count = min(kWidth, size - at);
        const Vec v = load(x + at, count);
        store(result + at, grad ? activated_backward<Kind>(load(grad + at, count), v) : activated<Kind>(v), count);
    }
}

void activate(const Activate& op, int threads) {
    parallel_for(ceil_div(op.size, kTaskElements), threads, [&](int64_t task) {
        const int64_t at = task * kTaskElements;
        with_type(op.dtype, [&](auto type) {
            using T = decltype(type);
            with_activation(op.kind, [&](auto kind) {
                activate_some<kind>(static_cast<const T*>(op.x) + at,
                                    op.grad ? static_cast<const T*>(op.grad) + at : nullptr,
                                    min(kTaskElements, op.size - at), static_cast<T*>(op.result) + at);
            });
        });
    });
}

}  // namespace
}  // namespace regrow::dense

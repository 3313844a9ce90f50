// Both passes for a few rows that lie across the lanes of one vector. Small blocks then need no picking and no
// shuffles but for their gradients, and the weights are still read and written where they lie.
#pragma once

#include "few_rows/forward.h"
#include "pack/micro_panel.h"

namespace regrow {
namespace {

constexpr int kLaneStretch = 256;  // weights that are converted together

// A matrix with up to kWidth rows.
template <class T>
class Lanes {
public:
    Lanes(T* start, int64_t rows, int64_t features) : start_(start), micro_{0, rows, 1}, features_(features) {
        for (int row = 0; row < kWidth; ++row) offsets_[row] = row * features;
    }

    void pack(Vec* to) const { regrow::pack(micro_, Patch<T>{start_, offsets_, features_}, to); }

    void unpack(Range features, const Vec* from, const T* bias) const {
        regrow::unpack<false>(micro_, from, bias ? bias + features.begin : bias,
                              Patch<T>{start_ + features.begin, offsets_, features.size()});
    }

private:
    T* start_;
    MicroPanel micro_;
    int64_t features_, offsets_[kWidth];
};

// Call `visit(first, count, weights)` for stretches of a row's blocks, with their weights as floats if there are any.
template <int Size, class T, class Visit>
REGROW_INLINE void for_each_lane_stretch(const Pattern& pattern, int64_t row, const T* values, Visit visit) {
    const int64_t end = pattern.row_starts[row + 1];
    for (int64_t n = pattern.row_starts[row]; n < end; n += kLaneStretch / Size) {
        const int64_t count = min(kLaneStretch / Size, end - n);
        if constexpr (std::is_same_v<T, float>) {
            visit(n, count, values ? values + n * Size : nullptr);
        } else {
            float weights[kLaneStretch];
            if (values) convert(values + n * Size, count * Size, weights);
            visit(n, count, values ? weights : nullptr);
        }
    }
}

// One row of blocks, of H outputs and B inputs.
template <int H, int B, class T>
void lane_spmm(const Pattern& pattern, int64_t row, const T* values, const Vec* x, Vec* y) {
    constexpr int kChains = 8 / H, kBlocks = ceil_div(kChains, B);  // enough sums under way to hide their latency
    Vec sums[kChains][H] = {};
    for_each_lane_stretch<H * B>(pattern, row, values, [&](int64_t first, int64_t count, const float* weights) {
        const int32_t* const columns = pattern.columns + first;
        const auto add = [&](int64_t n, int chain) REGROW_INLINE_LAMBDA {
            const Vec* const source = x + int64_t(held(columns[n])) * B;
            REGROW_UNROLL
            for (int at = 0; at < H * B; ++at)
                sums[(chain + at / H) % kChains][at % H] += weights[(n * H + at % H) * B + at / H] * source[at / H];
        };
        int64_t n = 0;
        for (; n + kBlocks <= count; n += kBlocks) {
            REGROW_UNROLL
            for (int k = 0; k < kBlocks; ++k) add(n + k, k);
        }
        for (; n < count; ++n) add(n, 0);
    });
    for (int i = 0; i < H; ++i) {
        y[i] = sums[0][i];
        for (int chain = 1; chain < kChains; ++chain) y[i] += sums[chain][i];
    }
}

// The input's gradient from `count` blocks.
template <int H, int B>
REGROW_INLINE void lane_input_gradient(const int32_t* columns, int64_t count, const float* weights,
                                       const Vec (&grad)[H], Vec* sums) {
    _Pragma("GCC unroll 4") for (int64_t n = 0; n < count; ++n) {
        Vec* const to = sums + int64_t(columns[n]) * B;
        REGROW_UNROLL
        for (int j = 0; j < B; ++j) {
            Vec sum = to[j];
            REGROW_UNROLL
            for (int i = 0; i < H; ++i) sum += weights[(n * H + i) * B + j] * grad[i];
            to[j] = sum;
        }
    }
}

// Their own gradients, a vector of them at a time. Past the last block, it is taken again.
template <int H, int B, class T>
REGROW_INLINE void lane_sddmm(const int32_t* columns, int64_t count, const Vec* x, const Vec (&grad)[H], T* to) {
    constexpr int kBlocks = ceil_div(kWidth, H * B);
    const auto run = [&](int64_t n, int64_t blocks) REGROW_INLINE_LAMBDA {
        REGROW_UNROLL
        for (int first = 0; first < kBlocks * H * B; first += kWidth) {
            Vec terms[kWidth];
            REGROW_UNROLL
            for (int at = first; at < first + kWidth; ++at)
                terms[at - first] =
                    x[int64_t(columns[n + min(at / (H * B), blocks - 1)]) * B + at % B] * grad[at / B % H];
            store_up_to(to + n * H * B + first, fold_all<kWidth>(terms), blocks * H * B - first);
        }
    };
    int64_t n = 0;
    for (; n + kBlocks <= count; n += kBlocks) run(n, kBlocks);
    if (n < count) count >= kBlocks ? run(count - kBlocks, kBlocks) : run(n, count);
}

template <int H, int B, class T>
void lanes_forward(const Pattern& pattern, const Operands& op, int threads) {
    Vec* const x = reinterpret_cast<Vec*>(scratch(Scratch::shared, pattern.in_features * kWidth));
    Lanes(static_cast<const T*>(op.source), op.rows, pattern.in_features).pack(x);
    const Lanes product(static_cast<T*>(op.product), op.rows, pattern.out_features);
    parallel_for(ceil_div(pattern.out_features, kTaskOutputs), threads, [&](int64_t task) {
        const Range outputs{task * kTaskOutputs, min((task + 1) * kTaskOutputs, pattern.out_features)};
        Vec y[kTaskOutputs];
        for (int64_t i = 0; i < outputs.size(); i += H)
            lane_spmm<H, B>(pattern, (outputs.begin + i) / H, static_cast<const T*>(op.values), x, y + i);
        product.unpack(outputs, y, static_cast<const T*>(op.bias));
    });
}

template <int H, int B, class T>
void lanes_backward(const Pattern& pattern, const Operands& op, int threads) {
    const int64_t inputs = pattern.in_features, outputs = pattern.out_features;
    // The groups are of outputs. Each has its own sums, which should cost little beside its weights.
    const int64_t groups = max(1, min(pattern.nnz * H * B / (64 * inputs), kMaxGroups));
    Vec* const x = reinterpret_cast<Vec*>(scratch(Scratch::shared, ((1 + groups) * inputs + outputs) * kWidth));
    Vec *const sums = x + inputs, *const grads = sums + groups * inputs;
    const T* const values = op.product ? static_cast<const T*>(op.values) : nullptr;
    T* const grad_values = static_cast<T*>(op.grad_values);
    Lanes(static_cast<const T*>(op.activations), op.rows, inputs).pack(x);
    Lanes(static_cast<const T*>(op.source), op.rows, outputs).pack(grads);

    parallel_for(groups, threads, [&](int64_t group) {
        Vec* const own = sums + group * inputs;
        zero(own, inputs * kWidth);
        const Range rows = share(outputs / H, groups, group);
        for (int64_t row = rows.begin; row < rows.end; ++row) {
            Vec grad[H];
            for (int i = 0; i < H; ++i) grad[i] = grads[row * H + i];
            for_each_lane_stretch<H * B>(pattern, row, values, [&](int64_t n, int64_t count, const float* weights) {
                if (weights) lane_input_gradient<H, B>(pattern.columns + n, count, weights, grad, own);
                if (grad_values) lane_sddmm<H, B>(pattern.columns + n, count, x, grad, grad_values + n * H * B);
            });
        }
    });
    if (op.product) {
        add_groups(reinterpret_cast<float*>(sums), groups, inputs * kWidth, {0, inputs * kWidth});
        Lanes(static_cast<T*>(op.product), op.rows, inputs).unpack({0, inputs}, sums, nullptr);
    }
    for (int64_t first = 0; op.grad_bias && first < outputs; first += kWidth) {
        Vec terms[kWidth];
        for (int i = 0; i < kWidth; ++i) terms[i] = grads[min(first + i, outputs - 1)];
        store_up_to(static_cast<T*>(op.grad_bias) + first, fold_all<kWidth>(terms), outputs - first);
    }
}

// For blocks of up to 4 x 4 that all lie inside the matrix.
void lanes(const Pattern& pattern, bool backward, const Operands& op, int threads) {
    with_block(pattern.block, [&](auto outputs, auto inputs) {
        constexpr int H = decltype(outputs)::value, B = decltype(inputs)::value;
        if constexpr (H <= 4) {
            with_type(op.dtype, [&](auto type) {
                (backward ? lanes_backward<H, B, decltype(type)> : lanes_forward<H, B, decltype(type)>)(pattern, op,
                                                                                                        threads);
            });
        }
    });
}

}  // namespace
}  // namespace regrow

// A lone token through an int8 matrix, with outputs across the lanes. It gives the same bits as a tile would.
#pragma once

#include "inference/quantise.h"

namespace regrow::inference {
namespace {

// One token uses each weight once, so it goes at the speed of memory.
constexpr int64_t kBytesAhead = 8192;

Ints dense_dots(const Matrix& matrix, const uint8_t* x, int64_t first) {
    constexpr int64_t kStep = sizeof(Bytes);
    const int64_t stride = round_up(matrix.inputs, 4), whole = stride / kStep * kStep;
    Ints dots;
    for (int group = 0; group < kWidth; group += 4) {
        const int8_t* rows[4];
        for (int i = 0; i < 4; ++i) rows[i] = matrix.bytes + min(first + group + i, matrix.outputs - 1) * stride;
        Ints sums[4] = {};
        const auto add = [&](int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
            REGROW_UNROLL
            for (int i = 0; i < 4; ++i) {
                __builtin_prefetch(rows[0] + 4 * at + i * kStep + kBytesAhead);  // the four rows as one stretch
                sums[i] = dot(sums[i], load_bytes(x + at), load_bytes(rows[i] + at, count));
            }
        };
        for (int64_t at = 0; at < whole; at += kStep) add(at, kStep);
        if (whole < stride) add(whole, stride - whole);
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) {
            int32_t total = 0;
            for (int lane = 0; lane < kWidth; ++lane) total += sums[i][lane];
            dots[group + i] = total;
        }
    }
    return dots;
}

// The steps of a vector of outputs are a multiple of four.
Ints slot_dots(const Matrix& matrix, const Entry* table, int64_t first) {
    Ints sums[4] = {};
    for (int64_t step = matrix.slot_starts[first / kWidth]; step < matrix.slot_starts[first / kWidth + 1]; step += 4) {
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) {
            const uint16_t* const slots = matrix.slots + (step + i) * 2 * kWidth;
            __builtin_prefetch(slots + kBytesAhead / 2);
            sums[i] = dot_slots(sums[i], table + held(size_t(matrix.windows[step + i])), slots);
        }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// The outputs from `first`, which is a multiple of kWidth. The token is the quantiser's first lane.
Vec row_outputs(const Matrix& matrix, const Row& row, const Quantiser& quantiser, int64_t first) {
    Ints dots = matrix.form == Form::dense ? dense_dots(matrix, row.bytes, first) : slot_dots(matrix, row.table, first);
    dots -= quantiser.zero[0] * Ints(load_bytes(matrix.sums + first));
    const int64_t left = matrix.outputs - first;
    const Vec scales = quantiser.scale[0] * load_up_to(matrix.scales + first, left);
    return __builtin_convertvector(dots, Vec) * scales + (matrix.bias ? load_up_to(matrix.bias + first, left) : Vec{});
}

// Quantise a token whose features lie in a row.
Quantiser fill_row(const Row& row, const float* x, int64_t features) {
    Extent lanes, extent;
    for (int64_t i = 0; i < features; i += kWidth) lanes.add(load_up_to(x + i, features - i));
    for (int lane = 0; lane < kWidth; ++lane) extent.add({Ints{} + lanes.high[lane], Bits{} + lanes.low[lane]});
    const Quantiser quantise(extent);
    typedef uint8_t Narrow __attribute__((vector_size(kWidth), aligned(1), may_alias));
    for (int64_t i = 0; i < features; i += kWidth)
        *reinterpret_cast<Narrow*>(row.bytes + i) =
            __builtin_convertvector(quantise(load_up_to(x + i, features - i)), Narrow);
    row.complete(features);
    return quantise;
}

}  // namespace
}  // namespace regrow::inference

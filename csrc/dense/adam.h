// Adam's step on weights or moments that are stored in 16 bits: widened, updated and rounded back in one pass.
#pragma once

#include "dense/rows.h"

namespace regrow::dense {
namespace {

// To one of the two neighbours in the format, as optim/rounding.py does with the same noise.
REGROW_INLINE Vec rounded_at_random(BFloat16, Vec exact, Vec noise) {
    return exact == exact ? Vec((Bits(exact) + Bits(noise)) & 0xffff0000) : exact;
}

REGROW_INLINE Vec rounded_at_random(Float16, Vec exact, Vec noise) {
    const Vec power = at_least(Vec(Bits(exact) & 0x7f800000), all(0x1p-14f));
    const Vec spacing = (power > 0x1p15f ? all(0x1p15f) : power) * 0x1p-10f;
    const Vec units = exact / spacing + noise, nearest = units + kRounder - kRounder;
    return (nearest > units ? nearest - 1 : nearest) * spacing;
}

REGROW_INLINE Vec rounded_at_random(float, Vec exact, Vec) { return exact; }

REGROW_INLINE Vec read(const Stored& array, int64_t at, int64_t count) {
    Vec v{};
    with_type(array.dtype, [&](auto type) REGROW_INLINE_LAMBDA {
        v = load(static_cast<const decltype(type)*>(array.data) + at, count);
    });
    return v;
}

REGROW_INLINE void write(const Stored& array, int64_t at, int64_t count, Vec v) {
    with_type(array.dtype, [&](auto type) REGROW_INLINE_LAMBDA {
        if (array.noise) v = rounded_at_random(type, v, load(static_cast<const float*>(array.noise) + at, count));
        store(static_cast<decltype(type)*>(array.data) + at, v, count);
    });
}

void adam_on(const Adam op, Range range) {
    for_each_vector(range.size(), [&](int64_t offset, int64_t count) REGROW_INLINE_LAMBDA {
        const int64_t at = range.begin + offset;
        const Vec weight = read(op.weight, at, count), before = read(op.mean, at, count);
        const Vec grad = load(op.grad + at, count) + op.coupled_decay * weight;
        const Vec mean = before + op.mean_share * (grad - before);
        const Vec square = op.square_decay * read(op.square, at, count) + op.square_share * grad * grad;
        Vec root;
        for (int i = 0; i < kWidth; ++i) root[i] = __builtin_sqrtf(square[i]);
        write(op.weight, at, count, weight * op.shrink - op.rate * mean / (root * op.root_scale + op.epsilon));
        write(op.mean, at, count, mean);
        write(op.square, at, count, square);
    });
}

void adam(const Adam& op, int threads) {
    parallel_for(ceil_div(op.size, kTaskElements), threads,
                 [&](int64_t i) { adam_on(op, {i * kTaskElements, min((i + 1) * kTaskElements, op.size)}); });
}

}  // namespace
}  // namespace regrow::dense

// Panels of tokens, the way in and out of them, and what is done to each token on its own.
#pragma once

#include "base/dtypes.h"
#include "base/runtime.h"
#include "inference/kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace regrow::inference {
namespace {

constexpr int kTile = 4;  // panels

// Adding this rounds a float to a whole number, which the low bits then hold.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2E = 1.442695041f;

REGROW_INLINE Vec all(float value) { return value - Vec{}; }

// These kernels are built without contraction, so that only what asks for it rounds differently between variants.
REGROW_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// NaN if `a` is.
REGROW_INLINE Vec at_least(Vec a, Vec least) {
#if defined(__AVX512F__)
    return _mm512_maskz_max_ps(0xffff, least, a);
#elif defined(__AVX2__)
    return _mm256_max_ps(least, a);
#else
    return a < least ? least : a;
#endif
}

template <int N>
REGROW_INLINE Vec polynomial(Vec x, const float (&falling)[N]) {
    Vec sum = all(falling[0]);
    REGROW_UNROLL
    for (int i = 1; i < N; ++i) sum = fma(sum, x, all(falling[i]));
    return sum;
}

// Within 2e-7, for x up to 126. It never gives less than 2^-80, since subnormal numbers are slow.
REGROW_INLINE Vec exp2(Vec x) {
    x = at_least(x, all(-80));
    const Vec whole = x + kRounder, rest = x - (whole - kRounder);
    const Vec power = polynomial(rest, {0.001326455f, 0.009671501f, 0.055507341f, 0.240222423f, 0.693146978f, 1.f});
    return power * Vec((Bits(whole) << 23) + 0x3f800000);
}

// x / (1 + 2^power)
REGROW_INLINE Vec damped(Vec x, Vec power) { return x / (1 + exp2(power > 60 ? all(60) : power)); }

template <Activation Kind>
REGROW_INLINE Vec activated(Vec x) {
    if constexpr (Kind == Activation::relu) return at_least(x, Vec{});
    if constexpr (Kind == Activation::silu) return damped(x, x * -kLog2E);
    if constexpr (Kind == Activation::gelu_tanh)
        return damped(x, x * polynomial(x * x, {-1.595769122f * 0.044715f * kLog2E, -1.595769122f * kLog2E}));
    if constexpr (Kind == Activation::gelu) {
        // The polynomial is fitted to log2 of the normal distribution's tail. GELU comes within 6e-7.
        const Vec below = Vec(Bits(x) | 0x80000000);
        const Vec tail = polynomial(below, {4.916164e-4f, 7.223907e-3f, 5.220949e-2f, -0.45953178f, 1.1510227f, -1.f});
        return fma(below, exp2(tail), at_least(x, Vec{}));
    }
    return x;
}

struct Panels {
    Vec* data;
    int64_t stride;
    int count;

    Vec* operator[](int64_t panel) const { return data + panel * stride; }
    Panels from_feature(int64_t feature) const { return {data + feature, stride, count}; }
    Panels part(Range panels) const { return {(*this)[panels.begin], stride, int(panels.size())}; }
};

// It leaves room for a whole last square, and keeps the panels of a tile in different sets of the cache.
constexpr int64_t stride_for(int64_t features) { return round_up(features, 2) + kWidth + 1; }

// Hands out scratch memory. One without any only counts what is asked for.
struct Arena {
    Vec* memory = nullptr;
    int64_t used = 0;

    Vec* take(int64_t vectors) {
        used += vectors;
        return memory ? memory + used - vectors : nullptr;
    }

    Panels take(int64_t features, int64_t panels) {
        return {take(stride_for(features) * panels), stride_for(features), int(panels)};
    }
};

// What `make(arena)` gives, in this thread's scratch memory of that kind.
template <class Make>
auto in_scratch(Scratch kind, Make make) {
    Arena needed;
    make(needed);
    Arena arena{reinterpret_cast<Vec*>(scratch(kind, needed.used * kWidth))};
    return make(arena);
}

// Fill a panel from `count` rows, and its other lanes with zeros. `row(lane)` is where one starts.
template <class Row>
void read_rows(Row row, int64_t count, int64_t features, Vec* panel) {
    for (int64_t at = 0; at < features; at += kWidth) {
        Vec square[kWidth];
        REGROW_UNROLL
        for (int lane = 0; lane < kWidth; ++lane)
            square[lane] = lane < count ? load_up_to(row(lane) + at, features - at) : Vec{};
        transpose(square);
        REGROW_UNROLL
        for (int i = 0; i < kWidth; ++i) panel[at + i] = square[i];
    }
}

template <class Row>
void write_rows(Row row, int64_t count, int64_t features, const Vec* panel) {
    for (int64_t at = 0; at < features; at += kWidth) {
        Vec square[kWidth];
        REGROW_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = at + i < features ? panel[at + i] : Vec{};
        transpose(square);
        REGROW_UNROLL
        for (int lane = 0; lane < kWidth; ++lane) {
            if (lane < count) store_up_to(row(lane) + at, square[lane], features - at);
        }
    }
}

// The mean of `term(i)` below `count`, which is a multiple of 4.
template <class Term>
REGROW_INLINE Vec mean_of(int64_t count, Term term) {
    Vec sums[4] = {};
    for (int64_t i = 0; i < count; i += 4) {
        REGROW_UNROLL
        for (int j = 0; j < 4; ++j) sums[j] += term(i + j);
    }
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(count);
}

// `y` may be `x`.
void normalise(const Norm& norm, int64_t features, Panels x, Panels y) {
    const float *const weight = norm.weight, *const bias = norm.bias;
    for (int panel = 0; panel < x.count; ++panel) {
        Vec *const from = x[panel], *const to = y[panel];
        const Vec mean = norm.centred ? mean_of(features, [&](int64_t i) { return from[i]; }) : Vec{};
        Vec factor = mean_of(features, [&](int64_t i) { return (from[i] - mean) * (from[i] - mean); });
        for (int lane = 0; lane < kWidth; ++lane) factor[lane] = 1 / __builtin_sqrtf(factor[lane] + norm.epsilon);
        for (int64_t i = 0; i < features; ++i)
            to[i] = fma((from[i] - mean) * factor, all(weight[i]), bias ? all(bias[i]) : Vec{});
    }
}

// Rotary positions, for one head of one panel. Each feature of its first half turns with that of the second.
void rotate(Vec* head, int64_t size, const Vec* cosines, const Vec* sines) {
    for (int64_t i = 0, j = size / 2; j < size; ++i, ++j) {
        const Vec first = head[i], second = head[j];
        head[i] = first * cosines[i] - second * sines[i];
        head[j] = second * cosines[j] + first * sines[j];
    }
}

// How tokens are shared out. With too few panels for a tile on each thread, the threads share each product instead.
struct Tiling {
    int64_t panels, tiles;
    int outer_threads, inner_threads;

    Tiling(int64_t tokens, int threads) : panels(ceil_div(tokens, kWidth)) {
        const bool apart = panels >= min(2 * threads, 2 * kTile);
        outer_threads = apart ? threads : 1;
        inner_threads = apart ? 1 : threads;
        tiles = min(panels, round_up(ceil_div(panels, kTile), outer_threads));
    }

    // `run` gets the range of a tile's panels.
    template <class Run>
    void each(Run run) const {
        parallel_for(tiles, outer_threads, [&](int64_t tile) { run(share(panels, tiles, tile)); });
    }
};

}  // namespace
}  // namespace regrow::inference

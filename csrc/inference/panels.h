// Panels of tokens, the way in and out of them, and what is done to each token on its own.
#pragma once

#include "base/dtypes.h"
#include "base/math.h"
#include "base/runtime.h"
#include "inference/kernels.h"

namespace regrow::inference {
namespace {

constexpr int kTile = 4;  // panels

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

// Attention for one head of one sample. Its output takes the place of its queries, and padding is never read.
#pragma once

#include "inference/product.h"

namespace regrow::inference {
namespace {

struct Head {
    const float *keys, *values;  // a row of `size` for each slot
    const int32_t* visible;
    int64_t size;
    float scale;  // which includes log2(e)

    int64_t row(int64_t key) const { return visible[key] * size; }
};

// For each of `count` turns, add `scalar(turn, i)` times `vector(turn, panel)` to `sums[i][panel]`.
template <int N, class Scalar, class Vector>
REGROW_INLINE void add_products(Vec (&sums)[4][N], int64_t count, Scalar scalar, Vector vector) {
    for (int64_t turn = 0; turn < count; ++turn) {
        Vec vectors[N];
        REGROW_UNROLL
        for (int p = 0; p < N; ++p) vectors[p] = held(vector(turn, p));
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) {
            const Vec factor = all(scalar(turn, i));
            REGROW_UNROLL
            for (int p = 0; p < N; ++p) sums[i][p] = fma(vectors[p], factor, sums[i][p]);
        }
    }
}

// Queries across the lanes of N panels. Each `sees` so many of the first `count` keys, or has -1 if it is another
// sample's. `weights` has room for N vectors for each key, rounded up to 4.
template <int N>
__attribute__((noinline)) void attend(const Head head, Panels queries, const Ints* sees, int count, Vec* weights) {
    Vec highest[N], total[N];
    for (int p = 0; p < N; ++p) highest[p] = all(-__builtin_inff()), total[p] = Vec{};
    for (int first = 0; first < count; first += 4) {
        const float* keys[4];
        for (int i = 0; i < 4; ++i) keys[i] = head.keys + head.row(min(first + i, count - 1));
        Vec scores[4][N] = {};
        add_products(
            scores, head.size, [&](int64_t at, int i) { return keys[i][at]; },
            [&](int64_t at, int p) { return queries[p][at]; });
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) {
            REGROW_UNROLL
            for (int p = 0; p < N; ++p) {
                weights[(first + i) * N + p] = scores[i][p];
                highest[p] = first + i < sees[p] ? at_least(scores[i][p], highest[p]) : highest[p];
            }
        }
    }
    for (int key = 0; key < count; ++key) {
        REGROW_UNROLL
        for (int p = 0; p < N; ++p) {
            Vec& weight = weights[key * N + p];
            total[p] += weight = key < sees[p] ? exp2((weight - highest[p]) * head.scale) : Vec{};
        }
    }
    for (int p = 0; p < N; ++p) total[p] = 1 / at_least(total[p], all(0.5f));  // a query that sees no key gets zeros
    for (int64_t first = 0; first < head.size; first += 4) {
        Vec sums[4][N] = {};
        add_products(
            sums, count, [&](int64_t key, int i) { return head.values[head.row(key) + first + i]; },
            [&](int64_t key, int p) { return weights[key * N + p]; });
        REGROW_UNROLL
        for (int i = 0; i < 4; ++i) {
            REGROW_UNROLL
            for (int p = 0; p < N; ++p) {
                Vec& output = queries[p][first + i];
                output = sees[p] < 0 ? output : sums[i][p] * total[p];
            }
        }
    }
}

// One query, in one `lane` of a panel, as in decoding. Here features and keys lie across the lanes.
// `room` is for the head's size and for `count` floats, each rounded up to whole vectors.
void attend_alone(const Head head, Vec* panel, int lane, int count, Vec* room) {
    const int64_t parts = ceil_div(head.size, kWidth);
    Vec *const query = room, *const weights = room + parts;
    query[parts - 1] = Vec{};
    for (int64_t i = 0; i < head.size; ++i) query[i / kWidth][i % kWidth] = panel[i][lane];
    const auto part_of = [&](const float* rows, int64_t key, int64_t part) REGROW_INLINE_LAMBDA {
        return load_up_to(rows + head.row(key) + part * kWidth, head.size - part * kWidth);
    };

    Vec highest = all(-__builtin_inff()), totals{};
    for (int first = 0; first < count; first += kWidth) {
        Vec products[kWidth] = {};
        for (int key = first; key < min(first + kWidth, count); ++key) {
            for (int64_t at = 0; at < head.size; at += 16) {  // the cache has left the processor's since the last token
                __builtin_prefetch(head.keys + head.row(key) + kWidth * head.size + at);
                __builtin_prefetch(head.values + head.row(key) + at);
            }
        }
        for (int64_t part = 0; part < parts; ++part) {
            REGROW_UNROLL
            for (int i = 0; i < kWidth; ++i)
                products[i] = fma(query[part], part_of(head.keys, min(first + i, count - 1), part), products[i]);
        }
        highest = at_least(weights[first / kWidth] = fold_all<kWidth>(products), highest);
    }
    Ints lanes;
    for (int i = 0; i < kWidth; ++i) lanes[i] = i, highest = at_least(highest, all(highest[i]));
    for (int first = 0; first < count; first += kWidth) {
        Vec& weight = weights[first / kWidth];
        totals += weight = lanes + first < count ? exp2((weight - highest) * head.scale) : Vec{};
    }
    float total = 0;
    for (int i = 0; i < kWidth; ++i) total += totals[i];

    for (int64_t part = 0; part < parts; ++part) {
        Vec sums[4] = {};
        for (int first = 0; first < count; first += 4) {
            REGROW_UNROLL
            for (int i = 0; i < 4; ++i) {
                const float weight = reinterpret_cast<const float*>(weights)[first + i];
                sums[i] = fma(all(weight), part_of(head.values, min(first + i, count - 1), part), sums[i]);
            }
        }
        query[part] = ((sums[0] + sums[1]) + (sums[2] + sums[3])) / (count ? total : 1);
    }
    for (int64_t i = 0; i < head.size; ++i) panel[i][lane] = query[i / kWidth][i % kWidth];
}

}  // namespace
}  // namespace regrow::inference

// A tile is a few dozen rows of a matrix, transposed: a feature is then some whole vectors, and a weight, wherever it
// lies, is one broadcast and that many multiply-adds.
#pragma once

#include "dtypes.h"

namespace regrow {
namespace {

constexpr int kVectors = 4;  // for each feature of a full tile; the last tile may have 1 or 2
constexpr int kTileRows = kVectors * kWidth;

// Some rows and columns of a row-major matrix.
template <class T>
struct Patch {
    T* start;
    int64_t stride, rows, columns;
};

// Pads with zeros to `vectors` and to whole blocks. With `ByQuads` the transposition stops halfway: the place of
// feature 4q + k then holds rows 4q to 4q + 3 of feature k, of k + 4, and so on across the vector.
template <bool ByQuads, class T>
void pack(Patch<const T> patch, Vec* tile, int64_t vectors) {
    for (int64_t v = 0; v < vectors; ++v) {
        const int64_t rows = patch.rows - v * kWidth;
        for (int64_t column = 0; column < round_up(patch.columns, kMaxBlock); column += kWidth) {
            const int64_t corner = v * kWidth * patch.stride + column, columns = patch.columns - column;
            Vec square[kWidth];
            if (rows >= kWidth && columns >= kWidth) {
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) square[i] = load(patch.start + corner + i * patch.stride);
            } else {
                Vec edge[kWidth] = {};  // apart from `square`, which a loop of unknown length would force into memory
                for (int i = 0; i < min(rows, kWidth) && columns > 0; ++i) {
                    edge[i] = load_up_to(patch.start + corner + i * patch.stride, columns);
                }
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) square[i] = edge[i];
            }
            transpose_within_quads(square);
            if (!ByQuads) transpose_quads(square);
            REGROW_UNROLL
            for (int i = 0; i < kWidth; ++i) tile[(column + i) * vectors + v] = square[i];
        }
    }
}

// Adds `bias`, if any, to each row. Leaves zeros in the tile, which costs nothing while its lines are at hand.
template <class T>
void unpack(Vec* tile, int64_t vectors, const T* bias, Patch<T> patch) {
    for (int64_t v = 0; v < vectors; ++v) {
        const int64_t rows = patch.rows - v * kWidth;
        for (int64_t column = 0; column < round_up(patch.columns, kMaxBlock); column += kWidth) {
            const int64_t corner = v * kWidth * patch.stride + column, columns = patch.columns - column;
            const Vec shift = bias && columns > 0 ? load_up_to(bias + column, columns) : Vec{};
            Vec square[kWidth];
            REGROW_UNROLL
            for (int i = 0; i < kWidth; ++i) {
                square[i] = tile[(column + i) * vectors + v];
                tile[(column + i) * vectors + v] = Vec{};
            }
            transpose_within_quads(square);
            transpose_quads(square);
            if (rows >= kWidth && columns >= kWidth) {
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) store(patch.start + corner + i * patch.stride, square[i] + shift);
            } else {
                Vec edge[kWidth];
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) edge[i] = square[i] + shift;
                for (int i = 0; i < min(rows, kWidth) && columns > 0; ++i) {
                    store_up_to(patch.start + corner + i * patch.stride, edge[i], columns);
                }
            }
        }
    }
}

// Add the sum of each feature's rows to its total.
void add_totals(const Vec* tile, int64_t vectors, int64_t features, float* totals) {
    for (int64_t first = 0; first < features; first += kWidth) {
        Vec sums[kWidth] = {};
        for (int64_t v = 0; v < vectors; ++v) {
            REGROW_UNROLL
            for (int i = 0; i < kWidth; ++i) sums[i] += tile[(first + i) * vectors + v];
        }
        store(totals + first, load(totals + first) + fold_all<kWidth>(sums));
    }
}

}  // namespace
}  // namespace regrow

// Packing a dense operand. A micro-panel is up to kNr of its rows, transposed, so that a feature is a few whole
// vectors. A weight is then one broadcast and that many multiply-adds, wherever it lies in the pattern.
#pragma once

#include "base/dtypes.h"

namespace regrow {
namespace {

constexpr int kVectors = 4;  // for each feature of a full micro-panel; the last micro-panel may have 1 or 2
constexpr int kNr = kVectors * kWidth;

struct MicroPanel {
    int64_t first, rows, vectors;
};

MicroPanel micro_panel_at(int64_t first, int64_t end) {
    const int64_t rows = min(kNr, end - first);
    return {first, rows, rows > 2 * kWidth ? kVectors : ceil_div(rows, kWidth)};
}

// Where the rows of a micro-panel lie, each with so many contiguous columns.
template <class T>
struct Patch {
    T* start;
    const int64_t* offsets;  // by row
    int64_t columns;
};

// Edges have their own function: loops of unknown length in `pack` would force `square` out of the registers.
template <class T>
__attribute__((noinline)) void pack_edge(MicroPanel micro, Patch<const T> patch, int64_t v, int64_t column, Vec* to) {
    const int64_t columns = min(kWidth, patch.columns - column);
    Vec square[kWidth] = {};
    for (int64_t i = 0; i < min(kWidth, micro.rows - v * kWidth); ++i)
        square[i] = load_up_to(patch.start + patch.offsets[v * kWidth + i] + column, columns);
    transpose(square);
    for (int64_t i = 0; i < columns; ++i) to[(column + i) * micro.vectors + v] = square[i];
}

// Rows past the micro-panel's last become zeros.
template <class T>
void pack(MicroPanel micro, Patch<const T> patch, Vec* to) {
    for (int64_t v = 0; v < micro.vectors; ++v) {
        int64_t column = 0;
        if ((v + 1) * kWidth <= micro.rows) {
            const T* rows[kWidth];
            for (int i = 0; i < kWidth; ++i) rows[i] = patch.start + patch.offsets[v * kWidth + i];
            for (; column + kWidth <= patch.columns; column += kWidth) {
                Vec square[kWidth];
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) square[i] = load(rows[i] + column);
                transpose(square);
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) to[(column + i) * micro.vectors + v] = square[i];
            }
        }
        for (; column < patch.columns; column += kWidth) pack_edge(micro, patch, v, column, to);
    }
}

// A micro-panel of lesser depth has only so many rows in a vector, for each of several features. The place of those
// features holds their vectors, from the first rows to the last. `row(i)` is a row of the kWidth features whose place
// is `to`.
template <int Depth, class Row>
REGROW_INLINE void place_shallow(MicroPanel micro, Row row, Vec* to) {
    const int64_t steps = micro.vectors * kWidth / Depth;
    for (int64_t step = 0; step < steps; ++step) {
        Vec rows[Depth];
        REGROW_UNROLL
        for (int i = 0; i < Depth; ++i) rows[i] = row(step * Depth + i);
        interleave(rows);
        REGROW_UNROLL
        for (int i = 0; i < Depth; ++i) to[i * steps + step] = rows[i];
    }
}

template <class Run>
REGROW_INLINE void with_depth(int depth, Run run) {
    with_constant<1, 2, 4, 8>(depth, [&](auto constant) {
        if constexpr (constant < kWidth) run(constant);
    });
}

template <class T>
void pack_shallow(MicroPanel micro, int depth, Patch<const T> patch, Vec* to) {
    with_depth(depth, [&](auto constant) {
        for (int64_t column = 0; column < patch.columns; column += kWidth) {
            const auto row = [&](int64_t i) REGROW_INLINE_LAMBDA {
                return i < micro.rows ? load_up_to(patch.start + patch.offsets[i] + column, patch.columns - column)
                                      : Vec{};
            };
            place_shallow<constant>(micro, row, to + column * micro.vectors);
        }
    });
}

// From the form of `pack` to that of `pack_shallow`.
void make_shallow(MicroPanel micro, int depth, int64_t features, Vec* packed) {
    for (int64_t first = 0; first < features; first += kWidth, packed += kWidth * micro.vectors) {
        Vec squares[kVectors][kWidth];
        for (int64_t v = 0; v < micro.vectors; ++v) {
            REGROW_UNROLL
            for (int i = 0; i < kWidth; ++i) squares[v][i] = packed[i * micro.vectors + v];
            transpose(squares[v]);
        }
        const auto row = [&](int64_t i) REGROW_INLINE_LAMBDA { return squares[i / kWidth][i % kWidth]; };
        with_depth(depth, [&](auto constant) { place_shallow<constant>(micro, row, packed); });
    }
}

template <bool Add, class T>
__attribute__((noinline)) void unpack_edge(MicroPanel micro, const Vec* from, const T* bias, Patch<T> patch, int64_t v,
                                           int64_t column) {
    const int64_t columns = min(kWidth, patch.columns - column);
    const Vec shift = bias ? load_up_to(bias + column, columns) : Vec{};
    Vec square[kWidth] = {};
    for (int64_t i = 0; i < columns; ++i) square[i] = from[(column + i) * micro.vectors + v];
    transpose(square);
    for (int64_t i = 0; i < min(kWidth, micro.rows - v * kWidth); ++i) {
        T* const to = patch.start + patch.offsets[v * kWidth + i] + column;
        store_up_to(to, square[i] + (Add ? load_up_to(to, columns) : shift), columns);
    }
}

// Writes each row plus `bias`, if any, or adds it to what is there.
template <bool Add, class T>
void unpack(MicroPanel micro, const Vec* from, const T* bias, Patch<T> patch) {
    for (int64_t v = 0; v < micro.vectors; ++v) {
        int64_t column = 0;
        if ((v + 1) * kWidth <= micro.rows) {
            T* rows[kWidth];
            for (int i = 0; i < kWidth; ++i) rows[i] = patch.start + patch.offsets[v * kWidth + i];
            for (; column + kWidth <= patch.columns; column += kWidth) {
                const Vec shift = bias ? load(bias + column) : Vec{};
                Vec square[kWidth];
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) square[i] = from[(column + i) * micro.vectors + v];
                transpose(square);
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i)
                    store(rows[i] + column, square[i] + (Add ? load(rows[i] + column) : shift));
            }
        }
        for (; column < patch.columns; column += kWidth) unpack_edge<Add>(micro, from, bias, patch, v, column);
    }
}

template <class T>
void add_bias(MicroPanel micro, Range features, const T* bias, Vec* packed) {
    for (int64_t i = 0; i < features.size(); ++i) {
        const float shift = load(bias + features.begin + i, 1)[0];
        for (int64_t v = 0; v < micro.vectors; ++v) packed[i * micro.vectors + v] += shift;
    }
}

// Add the sum of each feature's rows to the bias's gradient.
void add_bias_gradient(const Vec* micro, int64_t vectors, int64_t features, float* grad_bias) {
    for (int64_t first = 0; first < features; first += kWidth) {
        Vec sums[kWidth] = {};
        for (int64_t v = 0; v < vectors; ++v) {
            REGROW_UNROLL
            for (int i = 0; i < kWidth; ++i) sums[i] += micro[(first + i) * vectors + v];
        }
        store(grad_bias + first, load(grad_bias + first) + fold_all<kWidth>(sums));
    }
}

}  // namespace
}  // namespace regrow

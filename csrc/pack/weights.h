// Moving the weights of one tile between `values` and its slots, where they are floats in the order that the kernels
// use.
#pragma once

#include "pack/bitmaps.h"

namespace regrow {
namespace {

// A tile of an Index. The matrix has weights only for the first `channels` of each `period` inputs.
struct Slots {
    const Index& index;
    int64_t tile, channels, period;

    int64_t first() const { return index.tiles[tile].slot; }
    int64_t count() const { return index.tiles[tile + 1].slot - first(); }
    int64_t floats() const { return count() * index.piece_size; }
    int64_t first_target() const { return tile / index.k_tiles * kPanel; }
    int64_t first_source() const { return tile % index.k_tiles * index.kc; }
};

// Zero the weights that lie past the matrix's edges.
void clip(Slots slots, float* weights) {
    const Index& index = slots.index;
    const Shape piece = index.piece, block = index.pattern->block;
    const int64_t outputs = index.pattern->out_features;
    if (outputs % block.outputs == 0 && slots.channels % block.inputs == 0) return;
    const uint16_t* offset = index.offsets + slots.first();
    for (int64_t s = index.tiles[slots.tile].segment; s < index.tiles[slots.tile + 1].segment; ++s) {
        const Segment segment = index.segments[s];
        for (const uint16_t* end = offset + segment.slots; offset != end; ++offset, weights += index.piece_size) {
            const int64_t corner[2] = {slots.first_target() + segment.target, slots.first_source() + *offset};
            const int64_t height = outputs - corner[index.transposed];
            const int64_t width = max(0, slots.channels - corner[!index.transposed] % slots.period);
            for (int64_t i = 0; i < piece.outputs && (height < piece.outputs || width < piece.inputs); ++i) {
                for (int64_t j = i < height ? width : 0; j < piece.inputs; ++j) weights[i * piece.inputs + j] = 0;
            }
        }
    }
}

// Call `move(at, stored, count)` for each stretch of weights that is contiguous both among the slots and in `values`.
template <class T, class Move>
REGROW_INLINE void for_each_stretch(Slots slots, T* values, Move move) {
    const int32_t* const origins = slots.index.origins + slots.first();
    const int64_t count = slots.count(), block = slots.index.pattern->block.outputs, across = block / kMaxPiece;
    with_constant<4, 4 * 4, 8 * 8, 16 * 16>(block * slots.index.pattern->block.inputs, [&](auto size) {
        constexpr int kSize = size, kAhead = min(64, 1024 / kSize);
        for (int64_t slot = 0; slot < count; ++slot) {
            const T* const later = values + int64_t(origins[min(slot + kAhead, count - 1)]) * kSize;
            for (int i = 0; i < kSize; i += 64 / sizeof(T)) __builtin_prefetch(later + i);
            move(slot * kSize, values + int64_t(origins[slot]) * kSize, kSize);
        }
    });
    for (int64_t slot = 0; block > kMaxPiece && slot < count; ++slot) {
        T* const corner = values + (origins[slot] / across * block + origins[slot] % across) * kMaxPiece;
        for (int i = 0; i < kMaxPiece; ++i) move((slot * kMaxPiece + i) * kMaxPiece, corner + i * block, kMaxPiece);
    }
}

// Call `move(bitmap, place)` for each row of blocks, H outputs high, of a filled tile, whose slots are kPanel x kPanel
// weights even at the edges. `place(column)` is where a vector of its first output's weights lies among them. Those of
// each next output lie kMaxPiece further.
template <int H, class T, class Move>
REGROW_INLINE void for_each_bitmap(Slots slots, T* values, Move move) {
    constexpr int kAhead = 4, kPiece = kMaxPiece * kMaxPiece, kSegment = kPanel * kMaxPiece;
    const Index& index = slots.index;
    const int64_t corner[2] = {slots.first_target(), slots.first_source()};
    const int64_t first = corner[index.transposed], rows = min(kPanel, index.pattern->out_features - first) / H;
    const int64_t stride = ceil_div(index.pattern->in_features, kPanel);
    const Bitmap* const bitmaps = index.pattern->bitmaps + first / H * stride + corner[!index.transposed] / kPanel;
    const int down = index.transposed ? kPiece : kSegment, across = index.transposed ? kSegment : kPiece;
    static constexpr Bitmap kEmpty{};
    for (int64_t i = 0; i < kPanel / H; ++i) {
        __builtin_prefetch(bitmaps + min(i + 2 * kAhead, rows - 1) * stride);
        const Bitmap& later = bitmaps[min(i + ceil_div(kAhead, H), rows - 1) * stride];
        for (int k = 0; k < later.nnz * H; k += 64 / sizeof(T)) __builtin_prefetch(values + later.origin * H + k);
        const int64_t start = i * H / kMaxPiece * down + i * H % kMaxPiece * kMaxPiece;
        move(i < rows ? bitmaps[i * stride] : kEmpty,
             [=](int column) { return start + column / kMaxPiece * across + column % kMaxPiece; });
    }
}

template <class T>
void gather_filled(Slots slots, const T* values, float* weights) {
    if (slots.index.pattern->block.outputs == 1) {
        return for_each_bitmap<1>(slots, values, [&](const Bitmap& bitmap, auto place) {
            for_each_vector(*slots.index.pattern, bitmap, values,
                            [&](int column, Vec v) { store(weights + place(column), v); });
        });
    }
    for_each_bitmap<4>(slots, values, [&](const Bitmap& bitmap, auto place) {
        for_each_column_vector(bitmap, values, [&](int output, int column, Vec v) {
            store(weights + place(column) + output * kMaxPiece, v);
        });
    });
}

template <class T>
void scatter_filled(Slots slots, const float* weights, T* values) {
    if (slots.index.pattern->block.outputs == 1) {
        return for_each_bitmap<1>(slots, values, [&](const Bitmap& bitmap, auto place) {
            store_by_bitmap(bitmap, [&](int column) { return load(weights + place(column)); }, values);
        });
    }
    for_each_bitmap<4>(slots, values, [&](const Bitmap& bitmap, auto place) {
        store_columns_by_bitmap(
            bitmap, [&](int output, int column) { return load(weights + place(column) + output * kMaxPiece); }, values);
    });
}

constexpr int kBatch = 256;  // single weights that are picked, then converted together

template <class T>
void gather_unstructured(Slots slots, const T* values, float* weights) {
    const int32_t* const origins = slots.index.origins + slots.first();
    const uint16_t* const offsets = slots.index.offsets + slots.first();
    const int64_t end = slots.count();
    const uint16_t padding = slots.index.kc;
    for (int64_t first = 0; first < end; first += kBatch) {
        const int64_t count = min(kBatch, end - first);
        T picked[kBatch];
        for (int64_t i = 0; i < count; i += kStep) {
            REGROW_UNROLL
            for (int k = 0; k < kStep; ++k) picked[i + k] = values[held(int64_t(origins[first + i + k]))];
        }
        convert(picked, count, weights + first);
        for (int64_t i = first; i < first + count; ++i) weights[i] = offsets[i] == padding ? 0 : weights[i];
    }
}

// Backwards, so that a weight overwrites what the padding after it has left.
template <class T>
void scatter_unstructured(Slots slots, const float* weights, T* values) {
    const int32_t* const origins = slots.index.origins + slots.first();
    for (int64_t end = slots.count(); end > 0; end -= kBatch) {
        const int64_t first = max(0, end - kBatch);
        T narrowed[kBatch];
        convert(weights + first, end - first, narrowed);
        for (int64_t i = end - first; i > 0; i -= kStep) {
            REGROW_UNROLL
            for (int k = 1; k <= kStep; ++k) values[origins[first + i - k]] = narrowed[i - k];
        }
    }
}

void gather(Slots slots, Dtype dtype, const void* array, float* weights) {
    with_type(dtype, [&](auto type) {
        const auto* const values = static_cast<const decltype(type)*>(array);
        if (slots.index.filled) {
            gather_filled(slots, values, weights);
        } else if (slots.index.piece_size == 1) {
            gather_unstructured(slots, values, weights);
        } else {
            for_each_stretch(slots, values,
                             [&](int64_t at, auto* from, int count) { convert(from, count, weights + at); });
            clip(slots, weights);
        }
    });
}

void scatter(Slots slots, float* weights, Dtype dtype, void* array) {
    with_type(dtype, [&](auto type) {
        auto* const values = static_cast<decltype(type)*>(array);
        if (slots.index.filled) {
            scatter_filled(slots, weights, values);
        } else if (slots.index.piece_size == 1) {
            scatter_unstructured(slots, weights, values);
        } else {
            clip(slots, weights);
            for_each_stretch(slots, values, [&](int64_t at, auto* to, int count) { convert(weights + at, count, to); });
        }
    });
}

}  // namespace
}  // namespace regrow

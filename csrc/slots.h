// Moving weights between `values` and the slots of an Index, where they are floats in the order that the kernels use.
#pragma once

#include "dtypes.h"

namespace regrow {
namespace {

// Zero the weights of one cell that lie past the matrix's edge.
void clip(const Index& index, int64_t cell, float* slots) {
    const int64_t block = index.block;
    const int64_t targets = index.targets - cell / index.panels * index.band;
    const int64_t sources = index.sources - cell % index.panels * index.panel;
    if (min(targets, index.band) % block == 0 && min(sources, index.panel) % block == 0) return;
    int64_t slot = index.cells[cell].slot;
    for (int64_t s = index.cells[cell].segment; s < index.cells[cell + 1].segment; ++s) {
        for (const int64_t end = slot + index.segments[s].slots; slot < end; ++slot) {
            const int64_t inside[2] = {targets - index.segments[s].target, sources - index.offsets[slot]};
            const int64_t height = inside[index.transposed], width = inside[!index.transposed];
            for (int64_t i = 0; i < block; ++i) {
                for (int64_t j = i < height ? width : 0; j < block; ++j) slots[(slot * block + i) * block + j] = 0;
            }
        }
    }
}

// Without a branch, which would be mispredicted at the padding of every segment.
template <class T>
REGROW_INLINE T* choose(bool first, T* a, T* b) {
    asm("" : "+r"(a), "+r"(b));
    return __builtin_expect_with_probability(first, true, 0.5) ? a : b;
}

constexpr int kBatch = 256;  // single weights that are picked, then converted together

template <class T>
void gather(const Index& index, int64_t cell, const T* values, float* slots) {
    const int64_t begin = index.cells[cell].slot, end = index.cells[cell + 1].slot, size = index.block * index.block;
    if (size > 1) {
        for (int64_t slot = begin; slot < end; ++slot)
            convert(values + index.origins[slot] * size, size, slots + slot * size);
        return clip(index, cell, slots);
    }
    static constexpr T kZero{};
    for (int64_t slot = begin; slot < end; slot += kBatch) {
        const int32_t* const origins = index.origins + slot;
        const int64_t count = min(kBatch, end - slot);
        T picked[kBatch];
        for (int64_t i = 0; i < count; ++i) picked[i] = *choose(origins[i] >= 0, values + origins[i], &kZero);
        convert(picked, count, slots + slot);
    }
}

template <class T>
void scatter(const Index& index, int64_t cell, float* slots, T* values) {
    const int64_t begin = index.cells[cell].slot, end = index.cells[cell + 1].slot, size = index.block * index.block;
    if (size > 1) {
        clip(index, cell, slots);
        for (int64_t slot = begin; slot < end; ++slot)
            convert(slots + slot * size, size, values + index.origins[slot] * size);
        return;
    }
    for (int64_t slot = begin; slot < end; slot += kBatch) {
        const int32_t* const origins = index.origins + slot;
        const int64_t count = min(kBatch, end - slot);
        T narrowed[kBatch], discarded;
        convert(slots + slot, count, narrowed);
        for (int64_t i = 0; i < count; ++i) *choose(origins[i] >= 0, values + origins[i], &discarded) = narrowed[i];
    }
}

}  // namespace
}  // namespace regrow

// What passes between the module and the kernels. The kernels are compiled once for each instruction set, so this
// header holds only plain data: the linker would keep one copy of an inline function, perhaps the AVX-512 one, for all.
#pragma once

#include <cstdint>

namespace regrow {

enum class Dtype { float32, bfloat16, float16 };

// The blocks of an [out_features, in_features] matrix, as compressed rows.
struct Pattern {
    int64_t out_features, in_features;
    int block;
    int64_t count;
    const int32_t* row_starts;  // for each row of blocks, and one more
    const int32_t* columns;     // in blocks, rising within a row
};

constexpr int kMaxBlock = 16;

// Single weights are taken so many at a time, so at block 1 a segment is padded to a multiple of this.
constexpr int kStep = 4;

// The slots of one target in one cell. A kernel keeps the target's sums in registers while it goes through them.
struct Segment {
    uint16_t target;  // its first feature, from the start of the band
    uint16_t slots;
};

struct Cell {
    int64_t segment, slot;  // its first of each; it ends where the next cell starts
};

// A pattern in the order that the kernels walk it. Weights lead from source features to target features: from inputs to
// outputs, or the other way if `transposed`. A band of targets and a panel of sources meet in a cell.
struct Index {
    int64_t targets, sources;  // features
    int block;
    bool transposed;
    int band, panel;  // features in each
    int64_t bands, panels;
    const Cell* cells;  // [bands][panels], and one more
    const Segment* segments;
    const uint16_t* offsets;  // by slot: its first source, from the start of the panel; `panel` for padding
    const int32_t* origins;   // by slot: its block of `values`; -1 for padding
};

// With W as an Index sees it, [targets, sources]. All arrays are contiguous, and a null output is not computed.
struct Operands {
    Dtype dtype;
    int64_t rows;
    const void* source;   // [rows, sources]
    const void* values;   // [count, block, block]
    const void* bias;     // [targets], or null
    const void* partner;  // [rows, targets]; only `dots` needs it
    void* product;        // [rows, targets]: source @ W.T + bias
    void* dots;           // as `values`: partner.T @ source, where W has weights
    void* totals;         // [sources]: the sum of the rows of `source`
};

struct Variant {
    int feature_bytes;  // that one feature takes in a full tile
    void (*tiled)(const Index&, const Operands&, int threads);
    void (*by_row)(const Pattern&, const Operands&, int threads);  // only `product`, and only from inputs to outputs
};

extern const Variant avx512, avx2, portable;

}  // namespace regrow

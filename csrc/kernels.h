// What passes between the module and the kernels. The kernels are compiled once for each instruction set, so this
// header holds only plain data: the linker would keep one copy of an inline function, perhaps the AVX-512 one, for all.
//
// The words are those of BLIS. Weights lead from source features to target features. The sparse matrix is cut into
// panels of kPanel targets, and each panel into tiles of `kc` sources. The batch's rows are packed into micro-panels.
#pragma once

#include <cstdint>

namespace regrow {

enum class Dtype { float32, bfloat16, float16 };

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// Targets in a panel, which is the least work that a thread can be given.
constexpr int kPanel = 128;

// Which of kPanel inputs have weights, in one row of blocks.
struct Bitmap {
    int32_t origin, nnz;  // blocks, in `values`
    uint8_t mask[kPanel / 8];
};

// The weights of one block or piece, row by row. It is a square, or else 4 outputs x 1 input.
struct Shape {
    int outputs, inputs;
};

// The blocks of an [out_features, in_features] matrix, as compressed rows.
struct Pattern {
    int64_t out_features, in_features;
    Shape block;
    int64_t nnz;                // blocks
    const int32_t* row_starts;  // for each row of blocks, and one more
    const int32_t* columns;     // in blocks, rising within a row
    // [rows of blocks][in_features / kPanel, rounded up], with empty rows up to a multiple of 4 outputs.
    const Bitmap* bitmaps;  // null unless it may be filled
};

// The kernels take a larger block as several pieces of this size.
constexpr int kMaxPiece = 16;

// Single weights are taken so many at a time, so at block 1 a segment is padded to a multiple of this.
constexpr int kStep = 4;

// A kernel may read so many offsets past its last.
constexpr int kOffsetsAhead = 2 * kStep;

// The slots of one target in one tile. A kernel keeps the target's sums in registers while it goes through them. In
// a panel's first tile every target has a segment, if only an empty one, which gives its sums their first value.
struct Segment {
    uint16_t target;  // its first feature, from the start of the panel
    uint16_t slots;
};

struct Tile {
    int64_t segment, slot;  // its first of each; it ends where the next tile starts
};

// A pattern in the order that the kernels walk it. Its sources are the layer's inputs, or its outputs if `transposed`.
// A tile is a list of slots, each of which holds one piece of weights.
struct Index {
    const Pattern* pattern;
    bool transposed;
    bool filled;  // with zeros between the pattern's weights, so that every piece is there, in order
    int64_t targets, sources;  // features
    Shape piece;
    int piece_targets, piece_sources, piece_size;  // its sides as this index sees them, and their product
    int kc;                                        // sources in a tile
    int64_t panels, k_tiles;                       // in the matrix; in a panel
    int64_t most_slots;                            // in one tile
    const Tile* tiles;                             // [panels][k_tiles], and one more
    const Segment* segments;
    const uint16_t* offsets;  // by slot: its first source, from the start of the tile; `kc` for padding
    const int32_t* origins;   // by slot: its piece of `values`; for padding, that of the slot before
};

// A linear layer's part in a feed-forward block, whose hidden rows stay packed (see pack/hidden.h). The first layer
// writes them, and the second reads them through the activation.
struct FeedForward {
    bool first;
    Activation activation;  // none in the first layer, and in a layer on its own
    bool gated;             // the second layer's input has twice its features
};

// With W as an Index sees it, [targets, sources]. All arrays are contiguous, and a null output is not computed.
struct Operands {
    Dtype dtype;
    int64_t rows;
    const void* source;       // [rows, sources]
    const void* values;       // [nnz, block.outputs, block.inputs]
    const void* bias;         // [targets], or null
    const void* activations;  // [rows, targets]: the layer's input, in the backward pass
    void* product;            // [rows, targets]: the SpMM source @ W.T + bias
    void* grad_values;        // as `values`: the SDDMM activations.T @ source
    void* grad_bias;          // [sources]: the sum of the rows of `source`
    FeedForward part{};
    bool paired = false;  // multiply pairs of bfloat16 (see bf16/pairs.h)
};

// Along one axis of an image. The output's size settles how much padding follows the input.
struct Axis {
    int64_t input, output;  // pixels
    int64_t kernel, stride, dilation, padding;
};

// A convolution is a matrix product with a row for each output pixel. The matrix's inputs are the channels of each tap
// in turn, padded to whole blocks. Every array of the Operands that has rows is then a batch of images.
struct Convolution {
    int64_t images, channels;  // of the input
    Axis down, across;
    bool channels_last;
};

// Up to so many rows, using the weights where they lie costs less than gathering them and filling a micro-panel.
constexpr int kFewRows = 4;
constexpr int kLaneRows = 8;  // the same for small blocks, with the rows across the lanes

struct Variant {
    int feature_bytes;  // that one feature takes in a full micro-panel
    int width;          // floats in a vector
    int filled_rows;    // the most that `filled` takes
    void (*linear)(const Index&, const Operands&, int threads);
    void (*few_rows_forward)(const Pattern&, const Operands&, int threads);  // both on 1 to kFewRows
    void (*few_rows_backward)(const Pattern&, const Operands&, int threads);
    void (*lanes)(const Pattern&, bool backward, const Operands&, int threads);
    void (*filled)(const Pattern&, bool backward, const Operands&, int threads);
    void (*convolve)(const Index&, const Convolution&, const Operands&, int threads);
    bool (*all_finite)(Dtype, const void* array, int64_t count);
};

extern const Variant avx512, avx2, portable;

}  // namespace regrow

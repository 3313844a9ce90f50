// What passes between the module and the kernels for inference. As in ../kernels.h, it is all plain data.
//
// Tokens lie across the lanes of a vector. A panel is one vector for each feature, and a tile is up to four panels that
// go through a layer together. No lane ever meets another, so a token's result does not depend on its neighbours.
#pragma once

#include <cstdint>

#include "../kernels.h"

namespace regrow::inference {

// How int8 weights are walked. A step multiplies four inputs, for one output or for four.
enum class Form {
    dense,    // row by row, as they are stored
    singles,  // one output and any four inputs
    columns,  // four outputs and any four inputs
    squares,  // four outputs and four adjacent inputs
};

// A linear layer. Its weights are `floats` in the layer's own blocks, or else `bytes` of 7 bits in steps.
struct Matrix {
    int64_t outputs, inputs;
    Form form;
    Shape block;
    const float* floats;
    const int8_t* bytes;
    const int32_t* starts;    // the first block or step of each row of them, and one more; null if dense
    const uint16_t* columns;  // one for a block or a square's step, and four for any other step
    const float *scales, *bias;
    const int32_t* sums;  // of each output's bytes

    // Single weights once more, for a lone token, with outputs across the lanes. A slot has a weight in its high byte
    // and an input in its low one, counted from the start of a window. A step has two slots for each lane.
    const uint16_t *slots, *windows;
    const int32_t* slot_starts;
};

// A layer norm, or an RMS norm if it is not `centred`.
struct Norm {
    const float *weight, *bias;
    float epsilon;
    bool centred;
};

// One layer of a transformer.
struct Layer {
    const Matrix* projections[3];  // whose outputs in a row are the queries, keys and values; then null
    const Matrix *mix, *gate, *up, *down;
    Norm norms[2];
    float scale;  // of the attention scores
};

struct Architecture {
    int64_t width, heads, key_heads, head_size;
    bool norms_first;
    Activation activation;
};

struct Token {
    int64_t row;  // of the input and the output
    int32_t sample;
    int32_t slot;  // where its key and value go
    int32_t sees;  // so many of its sample's `visible` slots
};

struct Sample {
    int64_t begin, end;  // among the tokens
    const int32_t* visible;
    int64_t offset;  // of its keys among a layer's
};

// Keys and values by layer, sample, head and slot. These are the strides.
struct Cache {
    float* keys;
    int64_t layer, values, head;
};

struct Batch {
    const Token* tokens;
    const Sample* samples;
    int64_t count;  // tokens
    const float* x;
    float* y;
    const float *cosines, *sines;  // a row for each row of `x`; null without rotary positions
    Cache cache;                   // without `keys`, a slot is a token's index
    bool decoding;                 // each sample has one token, after earlier ones
};

struct Variant {
    int lanes, window;
    void (*linear)(const Matrix&, const float* x, int64_t rows, float* y, int threads);
    void (*transform)(const Architecture&, const Layer* layers, int64_t depth, const Batch&, int threads);
};

extern const Variant portable, avx2, vnni;

}  // namespace regrow::inference

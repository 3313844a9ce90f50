// What passes between the module and the kernels for the dense parts of a training step: attention, norms, residual
// sums, dropout, activations and the optimiser. As in ../kernels.h, it is all plain data.
#pragma once

#include "../kernels.h"

namespace regrow::dense {

// Whether an element is dropped follows from the seed, its row and its column, and so is the same in every variant,
// on any number of threads, and when backward asks again.
struct Dropout {
    float share;
    uint64_t seed;
};

// [batch, tokens, heads, features], with contiguous features. Strides count elements.
struct Heads {
    void* data;
    int64_t batch_stride, token_stride, head_stride;
};

struct Attention {
    Dtype dtype;
    bool paired;  // multiply pairs of bfloat16 (see bf16/pairs.h)
    int64_t batch, tokens, heads, key_heads, features;
    float scale;
    bool causal;
    Dropout dropout;     // of the weights, as a matrix with a row for each batch, head and query
    const bool* mask;    // [mask_batch, mask_queries, tokens]: the keys that a query sees; null for all
    int64_t mask_batch, mask_queries;  // 1 where all share
    const float* turns;  // [tokens, features / 2, 2]: cosines and sines that rotate queries and keys; or null
    bool halves;         // a feature turns with that of the other half, and `turns` is [tokens, 2, features / 2]
    Heads queries, keys, values;
    Heads output;  // backward, its gradient
    Heads grad_queries, grad_keys, grad_values;  // null forward
};

// Forward: sum = x + dropout(branch), and normed = layer_norm(sum). Without `branch`, x is the sum already. Without
// `weight` there is no norm, and then x may be null too. Arrays with rows are [rows, width].
struct AddNorm {
    Dtype dtype, branch_dtype, normed_dtype;  // a gradient has that of its array
    int64_t rows, width;
    Dropout dropout;
    const float *weight, *bias;
    float epsilon;
    bool centres;  // or else it is an RMS norm
    const void *x, *branch;
    void *sum, *normed;
};

// `grad_sum` and `grad_branch` may be null.
struct AddNormGradients {
    const void *grad_sum, *grad_normed;
    void *grad_x, *grad_branch;
    float *grad_weight, *grad_bias;
};

// With `grad`, the result is the gradient of x.
struct Activate {
    Dtype dtype;
    Activation kind;
    int64_t size;
    const void *x, *grad;
    void* result;
};

// A vector that the optimiser updates in place.
struct Stored {
    Dtype dtype;
    void* data;
    const void* noise;  // 32 bits an element, with which it is rounded at random; null to round to nearest
};

struct Adam {
    int64_t size;
    const float* grad;
    Stored weight, mean, square;
    float coupled_decay, shrink;                   // the gradient gains that much of the weight, which is then scaled
    float mean_share, square_decay, square_share;  // 1 - beta1, beta2, 1 - beta2
    float rate, root_scale, epsilon;               // the first two with their bias corrections
};

struct Variant {
    void (*attend)(const Attention&, int threads);
    void (*add_norm)(const AddNorm&, int threads);
    void (*add_norm_backward)(const AddNorm&, const AddNormGradients&, int threads);
    void (*activate)(const Activate&, int threads);
    void (*adam)(const Adam&, int threads);
};

extern const Variant avx512, avx2, portable;

}  // namespace regrow::dense

// A linear layer for inference, in the forms that the kernels walk.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "inference/kernels.h"

namespace regrow::inference {

// The kernels that go with those of that name for training. Without VNNI, AVX-512 runs those for AVX2.
const Variant& variant_for(const std::string& name);

// A layer as Python holds it. It has `floats`, or `bytes` and `scales`. A dense one has no `positions`.
struct Weights {
    int64_t outputs, inputs;
    Shape block;
    const int64_t* positions;
    int64_t count;  // blocks
    const float* floats;
    const int8_t* bytes;
    const float *scales, *bias;
};

class Linear {
public:
    // All but the positions must outlive it. Throws std::invalid_argument for weights that the kernels cannot take.
    Linear(const Weights& weights, const Variant& variant);

    const Variant& variant() const { return variant_; }
    const Matrix& matrix() const { return matrix_; }

    // Make the form for a lone token, which takes memory that only decoding should pay.
    void prepare_for_one_token();

    void forward(const float* x, int64_t rows, float* y, int threads);

private:
    void index_blocks(const Weights& weights);
    void make_dense_rows(const Weights& weights);
    void make_steps(const Weights& weights);
    void make_slots();

    const Variant& variant_;
    Matrix matrix_{};
    std::vector<int8_t> bytes_;
    std::vector<int32_t> starts_, sums_, slot_starts_;
    std::vector<uint16_t> columns_, slots_, windows_;
    std::once_flag has_slots_;
};

}  // namespace regrow::inference

// The layers of a transformer, and which tokens of a padded batch go through them together.
#pragma once

#include "inference/linear.h"

namespace regrow::inference {

// `samples` rows of `length` tokens, which follow `past` others.
struct Request {
    int64_t samples, length, past;
    const float* x;
    float* y;
    const bool* mask;       // [samples][past + length], false for padding; null if there is none
    const bool* skippable;  // [samples][length], with the mask: the padding that needs no output of its own
    const float *cosines, *sines;
    float* cache;  // [layer][keys or values][sample][head][capacity][head_size]; null if nothing is kept
    int64_t capacity;
};

class Stack {
public:
    // Throws std::invalid_argument, as `add` does, for sizes that the kernels cannot take or that do not fit together.
    Stack(const Architecture& shape, bool causal, const Variant& variant);

    // The matrices and the norms' weights must outlive it. `gate` may be null.
    void add(const std::vector<Linear*>& projections, Linear& mix, Linear* gate, Linear& up, Linear& down, Norm first,
             Norm second, float scale);

    const Architecture& shape() const { return shape_; }
    int64_t depth() const { return layers_.size(); }

    // Only a sample's first skippable place is computed. The others get a copy of its output.
    void run(const Request& request, int threads) const;

private:
    // Runs samples from `first` until there are enough tokens, and returns the next.
    int64_t run_group(const Request& request, int64_t first, int threads) const;

    const Architecture shape_;
    const bool causal_;
    const Variant& variant_;
    std::vector<Layer> layers_;
    std::vector<Linear*> linears_;
};

}  // namespace regrow::inference

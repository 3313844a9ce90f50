// One pattern on one variant of the kernels: the forms of it that they walk, and which kernel serves a call.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "index.h"

namespace regrow {

// Throws std::invalid_argument unless it holds.
void require(bool holds, const char* fault);

// Those that this processor can run, fastest first.
std::vector<std::string> variant_names();
void require_variant(const std::string& name);

// Whether that variant can multiply pairs of bfloat16 here: by an instruction, or in the portable one by emulation.
bool has_pairs(const std::string& variant);

class Layer {
public:
    // Throws std::invalid_argument as OwnedPattern does, or if the variant is not among those, or cannot use `pairs`.
    Layer(OwnedPattern pattern, const std::string& variant, bool pairs);

    const Pattern& pattern() const { return pattern_; }

    // Forward, or backward if `transposed`. Without `conv`, it is a linear layer.
    void run(bool transposed, Operands op, const Convolution* conv, int threads);

private:
    const Index& index(bool transposed, bool filled);

    const Variant& variant_;
    const bool pairs_;
    const OwnedPattern owned_;
    const Pattern pattern_;
    std::mutex mutex_;
    std::optional<OwnedIndex> indexes_[2][2];
};

}  // namespace regrow

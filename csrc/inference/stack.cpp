#include "inference/stack.h"

#include <algorithm>
#include <stdexcept>

namespace regrow::inference {
namespace {

// Samples go through all the layers in groups of about so many tokens for each thread, which stay in its caches.
constexpr size_t kGroup = 256;

}  // namespace

Stack::Stack(const Architecture& shape, bool causal, const Variant& variant)
    : shape_(shape), causal_(causal), variant_(variant) {
    if (std::min({shape.width, shape.heads, shape.key_heads, shape.head_size}) < 1 || shape.heads % shape.key_heads ||
        shape.width % 4 || shape.head_size % 4)
        throw std::invalid_argument("the width and the head size must be multiples of 4, and keys be shared evenly");
}

void Stack::add(const std::vector<Linear*>& projections, Linear& mix, Linear* gate, Linear& up, Linear& down,
                Norm first, Norm second, float scale) {
    std::vector<Linear*> linears = linears_;
    const auto checked = [&](Linear* linear, int64_t inputs, int64_t outputs) {
        const Matrix& matrix = linear->matrix();
        if (matrix.inputs != inputs || matrix.outputs != outputs || outputs % 4 || &linear->variant() != &variant_)
            throw std::invalid_argument("a layer's matrices do not fit together");
        linears.push_back(linear);
        return &matrix;
    };
    const int64_t width = shape_.width, wide = up.matrix().outputs;
    const int64_t queries = shape_.heads * shape_.head_size, keys = shape_.key_heads * shape_.head_size;
    Layer layer{{},
                checked(&mix, queries, width),
                gate ? checked(gate, width, wide) : nullptr,
                checked(&up, width, wide),
                checked(&down, wide, width),
                {first, second},
                scale};
    if (projections.size() == 1) {
        layer.projections[0] = checked(projections[0], width, queries + 2 * keys);
    } else {
        for (int i = 0; i < 3; ++i) layer.projections[i] = checked(projections.at(i), width, i ? keys : queries);
    }
    layers_.push_back(layer);
    linears_ = std::move(linears);
}

void Stack::run(const Request& request, int threads) const {
    for (int64_t first = 0; first < request.samples;) first = run_group(request, first, std::max(threads, 1));
}

int64_t Stack::run_group(const Request& request, int64_t first, int threads) const {
    const int64_t past = request.past, length = request.length, width = shape_.width;
    const int64_t head = request.capacity * shape_.head_size, sample_size = shape_.key_heads * head;
    std::vector<Token> tokens;
    std::vector<Sample> samples;
    std::vector<std::vector<int32_t>> visible;
    std::vector<std::pair<int64_t, int64_t>> copies;  // to a row, from a row

    int64_t sample = first;
    for (; sample < request.samples && tokens.size() < kGroup * threads; ++sample) {
        const bool* const mask = request.mask ? request.mask + sample * (past + length) : nullptr;
        const int64_t begin = tokens.size();
        std::vector<int32_t>& slots = visible.emplace_back();
        for (int64_t place = 0, padding = -1; place < past + length; ++place) {
            const int64_t row = sample * length + place - past;
            const int32_t slot = request.cache ? place : tokens.size();
            const bool real = !mask || mask[place];
            if (real) slots.push_back(slot);
            if (place < past) continue;
            const bool skips = !real && request.skippable[row];
            if (!skips || padding < 0) {
                tokens.push_back({row, int32_t(samples.size()), slot, int32_t(slots.size())});
                if (skips) padding = row;
            } else {
                copies.emplace_back(row, padding);
            }
        }
        for (size_t i = begin; !causal_ && i < tokens.size(); ++i) tokens[i].sees = slots.size();
        samples.push_back({begin, int64_t(tokens.size()), slots.data(), request.cache ? sample * sample_size : 0});
    }

    if (tokens.size() == 1) {
        for (Linear* linear : linears_) linear->prepare_for_one_token();
    }
    const Cache cache{request.cache, 2 * request.samples * sample_size, request.samples * sample_size, head};
    const Batch batch{tokens.data(), samples.data(), int64_t(tokens.size()), request.x, request.y, request.cosines,
                      request.sines, cache,          past > 0 && length == 1};
    variant_.transform(shape_, layers_.data(), depth(), batch, threads);
    for (const auto& [to, from] : copies) std::copy_n(request.y + from * width, width, request.y + to * width);
    return sample;
}

}  // namespace regrow::inference

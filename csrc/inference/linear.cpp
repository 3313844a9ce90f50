#include "inference/linear.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "layer.h"

namespace regrow::inference {
namespace {

constexpr int64_t kMostInputs = 1 << 16;  // a column has 16 bits
constexpr int kMostLanes = 16;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

const Variant& variant_for(const std::string& name) {
    require_variant(name);
#ifdef REGROW_X86
    if (name == "avx512" && __builtin_cpu_supports("avx512vnni")) return vnni;
    if (name != "portable") return avx2;
#endif
    return portable;
}

Linear::Linear(const Weights& weights, const Variant& variant) : variant_(variant) {
    const auto [down, across] = weights.block;
    require(weights.outputs > 0 && weights.outputs < INT32_MAX && weights.inputs > 0 && weights.inputs <= kMostInputs,
            "a layer needs outputs, and from 1 to 65,536 inputs");
    require(!weights.floats || (weights.outputs % 4 == 0 && weights.inputs % 4 == 0), "floats come in multiples of 4");
    require(down == across ? down == 1 || (down > 0 && down <= 64 && down % 4 == 0) : down == 4 && across == 1,
            "no kernel has that block");
    require(weights.count < INT32_MAX / (down * across), "the layer has too many weights");
    matrix_.outputs = weights.outputs, matrix_.inputs = weights.inputs;
    matrix_.form = !weights.positions ? Form::dense
                   : down == 1        ? Form::singles
                   : across == 1      ? Form::columns
                                      : Form::squares;
    matrix_.block = weights.positions ? weights.block : Shape{4, int(weights.inputs)};
    matrix_.floats = weights.floats, matrix_.scales = weights.scales, matrix_.bias = weights.bias;

    if (weights.positions) index_blocks(weights);
    if (!weights.floats) {
        const int64_t count = weights.positions ? weights.count * down * across : weights.outputs * weights.inputs;
        uint8_t largest = 0;
        for (int64_t i = 0; i < count; ++i) largest = std::max(largest, uint8_t(weights.bytes[i] + 63));
        require(largest <= 126, "an int8 weight lies outside -63 to 63");
        sums_.resize(ceil_div(weights.outputs, kMostLanes) * kMostLanes);
        weights.positions ? make_steps(weights) : make_dense_rows(weights);
        matrix_.sums = sums_.data();
    }
    if (weights.positions) matrix_.starts = starts_.data(), matrix_.columns = columns_.data();
}

void Linear::index_blocks(const Weights& weights) {
    const int64_t rows = ceil_div(weights.outputs, weights.block.outputs);
    const int64_t across = ceil_div(weights.inputs, weights.block.inputs);
    starts_.resize(rows + 1);
    columns_.resize(weights.count);
    for (int64_t i = 0, last = -1, row = 0; i < weights.count; last = weights.positions[i++]) {
        const int64_t position = weights.positions[i];
        require(last < position && position < rows * across, "positions must rise, and lie within the matrix");
        while (position >= (row + 1) * across) ++row;
        ++starts_[row + 1];
        columns_[i] = position - row * across;
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
}

// Rows of whole steps are used where they lie, so an output layer and its embedding share one table.
void Linear::make_dense_rows(const Weights& weights) {
    const int64_t inputs = weights.inputs, stride = ceil_div(inputs, 4) * 4;
    bytes_.resize(stride == inputs ? 0 : weights.outputs * stride);
    for (int64_t output = 0; output < weights.outputs; ++output) {
        const int8_t* const row = weights.bytes + output * inputs;
        sums_[output] = std::accumulate(row, row + inputs, 0);
        if (stride != inputs) std::copy_n(row, inputs, &bytes_[output * stride]);
    }
    matrix_.bytes = stride == inputs ? weights.bytes : bytes_.data();
}

// A square is cut into steps of 4 x 4. Narrower blocks are taken four at a time, and a row's last step is filled up.
void Linear::make_steps(const Weights& weights) {
    const int down = weights.block.outputs, across = weights.block.inputs, height = std::min(down, 4);
    const int64_t most_steps = across == 1 ? weights.count / 4 + starts_.size() : weights.count * down * across / 16;
    std::vector<int32_t> starts{0};
    std::vector<uint16_t> columns;
    columns.reserve(across == 1 ? 4 * most_steps : most_steps);
    bytes_.resize(most_steps * height * 4);
    int64_t step = 0;
    for (int64_t first = 0; first < weights.outputs; first += height) {
        const int64_t begin = starts_[first / down], end = starts_[first / down + 1];
        const auto take = [&](int64_t block, int input, int place) {
            for (int o = 0; o < height; ++o) {
                const int8_t weight = weights.bytes[(block * down + first % down + o) * across + input];
                sums_[first + o] += bytes_[(step * height + o) * 4 + place] = weight;
            }
        };
        for (int64_t block = begin; across == 1 && block < end; block += 4, ++step) {
            for (int place = 0; place < 4; ++place) {
                columns.push_back(columns_[std::min(block + place, end - 1)]);
                if (block + place < end) take(block + place, 0, place);
            }
        }
        for (int64_t block = begin; across > 1 && block < end; ++block) {
            const int64_t column = int64_t(columns_[block]) * across, inside = weights.inputs - column;
            for (int input = 0; input < std::min<int64_t>(across, inside); input += 4, ++step) {
                columns.push_back((column + input) / 4);
                for (int place = 0; place < 4 && input + place < inside; ++place) take(block, input + place, place);
            }
        }
        starts.push_back(step);
    }
    starts_ = std::move(starts), columns_ = std::move(columns);
    matrix_.bytes = bytes_.data();
    matrix_.block = {height, 4};
}

// The window of each step starts where the lane that is furthest behind needs it. The others take what lies within it.
void Linear::make_slots() {
    const int lanes = variant_.lanes, half = variant_.window / 2;
    slot_starts_.push_back(0);
    for (int64_t first = 0; first < matrix_.outputs; first += lanes) {
        int64_t next[kMostLanes] = {}, end[kMostLanes] = {};
        for (int lane = 0; lane < lanes && first + lane < matrix_.outputs; ++lane)
            next[lane] = 4 * int64_t(starts_[first + lane]), end[lane] = 4 * int64_t(starts_[first + lane + 1]);
        const auto column_of = [&](int lane) -> int64_t {
            while (next[lane] < end[lane] && !bytes_[next[lane]]) ++next[lane];
            return next[lane] < end[lane] ? columns_[next[lane]] : INT32_MAX;
        };
        for (;;) {
            int64_t least = INT32_MAX;
            for (int lane = 0; lane < lanes; ++lane) least = std::min(least, column_of(lane));
            if (least == INT32_MAX && windows_.size() % 4 == 0) break;
            const int window = least == INT32_MAX ? 0 : least / half * half;
            windows_.push_back(window);
            for (int slot = 0; slot < 2 * lanes; ++slot) {
                const int64_t place = column_of(slot / 2) - window;
                slots_.push_back(place < 2 * half ? uint8_t(bytes_[next[slot / 2]++]) << 8 | place : 0);
            }
        }
        slot_starts_.push_back(windows_.size());
    }
    slots_.shrink_to_fit();
    matrix_.slots = slots_.data(), matrix_.windows = windows_.data(), matrix_.slot_starts = slot_starts_.data();
}

void Linear::prepare_for_one_token() {
    if (!matrix_.floats && matrix_.form == Form::singles) std::call_once(has_slots_, [this] { make_slots(); });
}

void Linear::forward(const float* x, int64_t rows, float* y, int threads) {
    require(!matrix_.floats, "only an int8 layer runs on its own");
    if (rows == 1) prepare_for_one_token();
    if (rows > 0) variant_.linear(matrix_, x, rows, y, std::max(threads, 1));
}

}  // namespace regrow::inference

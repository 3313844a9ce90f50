#include "layer.h"

#include <algorithm>
#include <stdexcept>

namespace regrow {
namespace {

// Multiplications that take about as long as waking the other threads.
constexpr double kLittleWork = 1 << 20;

// Pairing the weights is paid for once a call, and the kernels for pairs take only full micro-panels.
constexpr int64_t kLeastPairedRows = 64;

std::vector<std::pair<std::string, const Variant*>> variants() {
    std::vector<std::pair<std::string, const Variant*>> found;
#ifdef REGROW_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq"))
        found.emplace_back("avx512", &avx512);
    // Every processor with these two has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &avx2);
#endif
    found.emplace_back("portable", &portable);
    return found;
}

const Variant& find_variant(const std::string& name) {
    for (const auto& entry : variants()) {
        if (entry.first == name) return *entry.second;
    }
    throw std::invalid_argument("this processor cannot run kernels named '" + name + "'");
}

// The more weights a block has, the longer `few_rows` stays quicker, which takes a vector of them at a time.
bool suits_lanes(const Pattern& pattern, int64_t rows, const Variant& variant) {
    const Shape block = pattern.block;
    const int least_rows = block.outputs == 1 ? 2 : block.inputs == 1 ? 3 : kFewRows + 1;
    return block.outputs <= 4 && least_rows <= rows && rows <= std::min(variant.width, kLaneRows) &&
           pattern.out_features % block.outputs == 0 && pattern.in_features % block.inputs == 0;
}

// Whether `few_rows/` may take so many. Each strip reads all the rows, so they should stay in the second-level cache.
bool are_few(int64_t rows, int64_t inputs, const Variant& variant) {
    constexpr int64_t kCachedFloats = 1 << 16;
    const int64_t most = std::max<int64_t>(kLaneRows, kCachedFloats / inputs);
    return 0 < rows && rows <= std::min<int64_t>(most, std::max(variant.filled_rows, kFewRows));
}

constexpr double kNever = 2;

// The density from which `few_rows/filled.h` is quickest. Its time hardly depends on the density, and the other kernels
// share the cost of finding a weight among more rows. Only AVX-512 fills out a vector in one instruction.
double worth_filling_strips(Shape block, int64_t rows, int width) {
    if (width < 16) return block.outputs == 1 ? std::min(0.28 + 0.04 * rows, 0.6) : kNever;
    if (block.outputs == 1) return 0.11 + 0.007 * rows;
    if (block.outputs == 4) return rows == 1 ? 0.55 : 0.23 + 0.012 * rows;
    return rows > kFewRows ? 0.45 + 0.01 * rows : kNever;
}

// The density from which a filled Index is quicker. Picking single weights costs more than placing them by vectors,
// which matters the more, the fewer rows there are. With 4 lanes they are placed one by one, and that is reversed.
// Blocks of 4 x 1 share their loads, and only their backward pass loses to a dense one.
double worth_filling_index(Shape block, int64_t rows, int width) {
    if (block.inputs > 1) return kNever;
    const double on_many_rows = block.outputs == 1 ? 0.55 : 0.7;
    if (width == 4) return on_many_rows + 16.0 / (rows + 1);
    return block.outputs == 1 ? on_many_rows - 0.35 * 32 / (rows + 32) : on_many_rows;
}

}  // namespace

void require(bool holds, const char* fault) {
    if (!holds) throw std::invalid_argument(fault);
}

std::vector<std::string> variant_names() {
    std::vector<std::string> names;
    for (const auto& entry : variants()) names.push_back(entry.first);
    return names;
}

void require_variant(const std::string& name) { find_variant(name); }

bool has_pairs(const std::string& variant) {
#ifdef REGROW_X86
    if (variant == "avx512") return __builtin_cpu_supports("avx512bf16");
#endif
    return variant == "portable";
}

Layer::Layer(OwnedPattern pattern, const std::string& variant, bool pairs)
    : variant_(find_variant(variant)), pairs_(pairs), owned_(std::move(pattern)), pattern_(owned_.view()) {
    if (pairs && !has_pairs(variant)) throw std::invalid_argument("these kernels cannot multiply pairs here");
}

void Layer::run(bool transposed, Operands op, const Convolution* conv, int threads) {
    const double weights = double(pattern_.nnz) * pattern_.block.outputs * pattern_.block.inputs;
    if (threads < 1 || weights * std::max<int64_t>(op.rows, 16) < kLittleWork) threads = 1;  // fewer rows cost as much

    const int64_t source_size = transposed ? op.rows * pattern_.out_features
                                : conv     ? conv->images * conv->channels * conv->down.input * conv->across.input
                                           : op.rows * (pattern_.in_features << op.part.gated);
    const bool alone = !conv && !op.part.first && op.part.activation == Activation::none;
    // A zero that stands in for an absent weight would spread an infinity or a NaN.
    const auto fills_from = [&](double density) {
        return pattern_.bitmaps && filled_density(pattern_) >= density &&
               variant_.all_finite(op.dtype, op.source, source_size);
    };
    const bool few = alone && are_few(op.rows, pattern_.in_features, variant_);
    if (few && variant_.filled_rows && fills_from(worth_filling_strips(pattern_.block, op.rows, variant_.width)))
        return variant_.filled(pattern_, transposed, op, threads);
    if (few && suits_lanes(pattern_, op.rows, variant_)) return variant_.lanes(pattern_, transposed, op, threads);
    if (few && op.rows <= kFewRows)
        return (transposed ? variant_.few_rows_backward : variant_.few_rows_forward)(pattern_, op, threads);

    const bool filled = !(few && pattern_.block.outputs == 1) &&  // strips would have been quicker still
                        fills_from(worth_filling_index(pattern_.block, op.rows, variant_.width));
    if (conv) return variant_.convolve(index(transposed, filled), *conv, op, threads);
    // Forward, a block of 4 x 1 has no two weights for one output.
    const bool lone_sources = !filled && !transposed && pattern_.block.outputs != pattern_.block.inputs;
    op.paired = pairs_ && op.dtype == Dtype::bfloat16 && op.rows >= kLeastPairedRows && !lone_sources;
    variant_.linear(index(transposed, filled), op, threads);
}

// Inference never pays for a transposed index, nor generation for any.
const Index& Layer::index(bool transposed, bool filled) {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::optional<OwnedIndex>& index = indexes_[transposed][filled];
    if (!index) index.emplace(pattern_, transposed, filled, variant_);
    return index->view();
}

}  // namespace regrow

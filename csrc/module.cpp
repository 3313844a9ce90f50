// The Python module. It takes arrays by DLPack and checks every size, so that the kernels need not.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <optional>
#include <stdexcept>

#include "index.h"
#include "runtime.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace regrow {
namespace {

using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;

// Up to so many rows, reading the pattern once a row costs less than gathering the weights and filling a tile.
constexpr int64_t kFewRows = 3;

// Multiplications that take about as long as waking the other threads.
constexpr double kLittleWork = 1 << 20;

// Those that this processor can run, fastest first.
std::vector<std::pair<std::string, const Variant*>> variants() {
    std::vector<std::pair<std::string, const Variant*>> found;
#ifdef REGROW_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq"))
        found.emplace_back("avx512", &avx512);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.emplace_back("avx2", &avx2);
#endif
    found.emplace_back("portable", &portable);
    return found;
}

std::vector<std::string> variant_names() {
    std::vector<std::string> names;
    for (const auto& entry : variants()) names.push_back(entry.first);
    return names;
}

const Variant& find_variant(const std::string& name) {
    for (const auto& entry : variants()) {
        if (entry.first == name) return *entry.second;
    }
    throw std::invalid_argument("this processor cannot run kernels named '" + name + "'");
}

Dtype dtype_of(const Array& array) {
    using Code = nb::dlpack::dtype_code;
    if (array.dtype() == nb::dtype<float>()) return Dtype::float32;
    if (array.dtype() == nb::dlpack::dtype{uint8_t(Code::Bfloat), 16, 1}) return Dtype::bfloat16;
    if (array.dtype() == nb::dlpack::dtype{uint8_t(Code::Float), 16, 1}) return Dtype::float16;
    throw std::invalid_argument("arrays must be float32, bfloat16 or float16");
}

// The memory of an array of so many rows and columns, whatever its shape; null for None.
void* checked(const char* name, const Array& array, Dtype dtype, int64_t rows, int64_t columns) {
    if (!array.is_valid()) return nullptr;
    const int64_t size = array.size();
    if (dtype_of(array) != dtype || size % columns != 0 || size / columns != rows)
        throw std::invalid_argument(std::string(name) +
                                    " does not have the dtype and size that the other arguments imply");
    return array.data();
}

OwnedPattern read_pattern(const Array& positions, int64_t out_features, int64_t in_features, int block) {
    const auto read = [&](auto type) {
        return OwnedPattern(static_cast<const decltype(type)*>(positions.data()), positions.size(), out_features,
                            in_features, block);
    };
    if (positions.dtype() == nb::dtype<int32_t>()) return read(int32_t{});
    if (positions.dtype() == nb::dtype<int64_t>()) return read(int64_t{});
    throw std::invalid_argument("positions must be int32 or int64");
}

// One pattern on one variant.
class Layer {
public:
    Layer(const Array& positions, int64_t out_features, int64_t in_features, int block, const std::string& variant)
        : variant_(find_variant(variant)),
          owned_(read_pattern(positions, out_features, in_features, block)),
          pattern_(owned_.view()) {}

    void forward(const Array& x, const Array& values, const Array& bias, const Array& y, int threads) {
        Operands op{};
        op.dtype = dtype_of(x);
        op.rows = x.size() / pattern_.in_features;
        op.source = checked("x", x, op.dtype, op.rows, pattern_.in_features);
        op.values = checked("values", values, op.dtype, pattern_.count, pattern_.block * pattern_.block);
        op.bias = checked("bias", bias, op.dtype, 1, pattern_.out_features);
        op.product = checked("y", y, op.dtype, op.rows, pattern_.out_features);
        nb::gil_scoped_release unlocked;
        if (op.rows <= kFewRows) {
            variant_.by_row(pattern_, op, worth_using(threads, op.rows));
        } else {
            variant_.tiled(index(false), op, worth_using(threads, op.rows));
        }
    }

    void backward(const Array& grad, const Array& x, const Array& values, const Array& grad_x, const Array& grad_values,
                  const Array& grad_bias, int threads) {
        Operands op{};
        op.dtype = dtype_of(x);
        op.rows = x.size() / pattern_.in_features;
        op.source = checked("grad", grad, op.dtype, op.rows, pattern_.out_features);
        op.values = checked("values", values, op.dtype, pattern_.count, pattern_.block * pattern_.block);
        op.partner = checked("x", x, op.dtype, op.rows, pattern_.in_features);
        op.product = checked("grad_x", grad_x, op.dtype, op.rows, pattern_.in_features);
        op.dots = checked("grad_values", grad_values, op.dtype, pattern_.count, pattern_.block * pattern_.block);
        op.totals = checked("grad_bias", grad_bias, op.dtype, 1, pattern_.out_features);
        nb::gil_scoped_release unlocked;
        variant_.tiled(index(true), op, worth_using(threads, op.rows));
    }

private:
    int worth_using(int threads, int64_t rows) const {
        const double weights = double(pattern_.count) * pattern_.block * pattern_.block;
        return weights * std::max<int64_t>(rows, 16) < kLittleWork ? 1
                                                                   : std::max(threads, 1);  // fewer rows cost as much
    }

    // Inference never pays for the transposed index, nor generation for either.
    const Index& index(bool transposed) {
        const std::lock_guard<std::mutex> lock(mutex_);
        if (!indexes_[transposed]) indexes_[transposed].emplace(pattern_, transposed, variant_);
        return indexes_[transposed]->view();
    }

    const Variant& variant_;
    const OwnedPattern owned_;
    const Pattern& pattern_;
    std::mutex mutex_;
    std::optional<OwnedIndex> indexes_[2];
};

// An array that had to be converted would be a copy, and what we wrote to it would be lost.
auto array(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace
}  // namespace regrow

NB_MODULE(_native, module) {
    using namespace regrow;
    module.def("variants", variant_names);
    module.def("share_openmp_of", share_openmp_of, "library"_a);
    nb::class_<Layer>(module, "Layer")
        .def(nb::init<const Array&, int64_t, int64_t, int, const std::string&>(), array("positions"), "out_features"_a,
             "in_features"_a, "block"_a, "variant"_a)
        .def("forward", &Layer::forward, array("x"), array("values"), array("bias").none(), array("y"), "threads"_a)
        .def("backward", &Layer::backward, array("grad"), array("x"), array("values"), array("grad_x").none(),
             array("grad_values").none(), array("grad_bias").none(), "threads"_a);
}

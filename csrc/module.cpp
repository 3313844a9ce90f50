// The Python module, and its classes for sparse layers.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "arrays.h"
#include "base/runtime.h"
#include "layer.h"

namespace regrow {

namespace inference {
void define(nb::module_& module);
}
namespace dense {
void define(nb::module_& module);
}

namespace {

// The allocator maps an array this large afresh every time, and in small pages its faults would rival the arithmetic.
void ask_for_huge_pages([[maybe_unused]] const Array& output) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kAlwaysMapped = 32 << 20, kHugePage = 2 << 20;
    if (!output.is_valid() || output.nbytes() < kAlwaysMapped) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(output.data()), skipped = -start % kHugePage;
    madvise(reinterpret_cast<void*>(start + skipped), (output.nbytes() - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
#endif
}

OwnedPattern read_pattern(const Array& positions, int64_t out_features, int64_t in_features, Shape block) {
    const auto read = [&](auto type) {
        return OwnedPattern(static_cast<const decltype(type)*>(positions.data()), positions.size(), out_features,
                            in_features, block);
    };
    if (positions.dtype() == nb::dtype<int32_t>()) return read(int32_t{});
    if (positions.dtype() == nb::dtype<int64_t>()) return read(int64_t{});
    throw std::invalid_argument("positions must be int32 or int64");
}

struct Sizes {
    int64_t rows;
    Size input, output;
};

Sizes sizes_of(const Pattern& pattern, const Array& x, const Convolution* conv, const FeedForward* part) {
    if (!conv) {
        const int64_t width = pattern.in_features << (part && part->gated), rows = x.size() / width;
        return {rows, {rows, width}, {rows, pattern.out_features}};
    }
    require(!part, "a convolution is no part of a feed-forward block");
    const Axis &down = conv->down, &across = conv->across;
    const int64_t period = (conv->channels + pattern.block.inputs - 1) / pattern.block.inputs * pattern.block.inputs;
    if (down.kernel * across.kernel * period != pattern.in_features)
        throw std::invalid_argument("the pattern is not that of this kernel and these channels");
    const int64_t pixels = down.output * across.output;
    return {conv->images * pixels,
            {conv->images * conv->channels, down.input * across.input},
            {conv->images * pattern.out_features, pixels}};
}

void forward(Layer& layer, const Array& x, const Array& values, const Array& bias, const Array& y, int threads,
             const Convolution* conv, const FeedForward* part) {
    const Pattern& pattern = layer.pattern();
    const Sizes sizes = sizes_of(pattern, x, conv, part);
    Operands op{};
    if (part) op.part = *part;
    op.dtype = dtype_of(x);
    op.rows = sizes.rows;
    op.source = checked("x", x, op.dtype, sizes.input);
    op.values = checked("values", values, op.dtype, {pattern.nnz, pattern.block.outputs * pattern.block.inputs});
    op.bias = checked("bias", bias, op.dtype, {1, pattern.out_features});
    op.product = checked("y", y, op.dtype, sizes.output);
    ask_for_huge_pages(y);
    nb::gil_scoped_release unlocked;
    layer.run(false, op, conv, threads);
}

void backward(Layer& layer, const Array& grad, const Array& x, const Array& values, const Array& grad_x,
              const Array& grad_values, const Array& grad_bias, int threads, const Convolution* conv,
              const FeedForward* part) {
    const Pattern& pattern = layer.pattern();
    const Sizes sizes = sizes_of(pattern, x, conv, part);
    const Size weights{pattern.nnz, pattern.block.outputs * pattern.block.inputs};
    Operands op{};
    if (part) op.part = *part;
    op.dtype = dtype_of(x);
    op.rows = sizes.rows;
    op.source = checked("grad", grad, op.dtype, sizes.output);
    op.values = checked("values", values, op.dtype, weights);
    op.activations = checked("x", x, op.dtype, sizes.input);
    op.product = checked("grad_x", grad_x, op.dtype, sizes.input);
    op.grad_values = checked("grad_values", grad_values, op.dtype, weights);
    op.grad_bias = checked("grad_bias", grad_bias, op.dtype, {1, pattern.out_features});
    ask_for_huge_pages(grad_x);
    nb::gil_scoped_release unlocked;
    layer.run(true, op, conv, threads);
}

Axis read_axis(const std::array<int32_t, 6>& sizes) {
    const auto [input, output, kernel, stride, dilation, padding] = sizes;
    if (std::min({input, output, kernel, stride, dilation}) < 1 || padding < 0)
        throw std::invalid_argument("a convolution's sizes must be positive, and its padding not negative");
    return {input, output, kernel, stride, dilation, padding};
}

bool same_bytes(const Array& a, const Array& b, int threads) {
    constexpr size_t kPart = 256 << 10;  // takes longer than waking a thread
    const size_t size = a.nbytes();
    if (size != b.nbytes()) return false;
    std::atomic<bool> same = true;
    parallel_for((size + kPart - 1) / kPart, threads, [&](int64_t part) {
        const auto start = [&](const Array& array) { return static_cast<const char*>(array.data()) + part * kPart; };
        if (std::memcmp(start(a), start(b), std::min<size_t>(kPart, size - part * kPart))) same = false;
    });
    return same;
}

}  // namespace
}  // namespace regrow

NB_MODULE(_native, module) {
    using namespace regrow;
    nb::set_leak_warnings(false);  // a Layer in one of PyTorch's caches may outlive the interpreter
    nb::enum_<Activation>(module, "Activation")
        .value("none", Activation::none)
        .value("relu", Activation::relu)
        .value("gelu", Activation::gelu)
        .value("gelu_tanh", Activation::gelu_tanh)
        .value("silu", Activation::silu);
    inference::define(module);
    dense::define(module);
    module.attr("FEW_ROWS") = kLaneRows;
    module.def("variants", variant_names);
    module.def("has_pairs", has_pairs, "variant"_a);
    module.def("share_openmp_of", share_openmp_of, "library"_a);
    module.def("same_bytes", same_bytes, array("a"), array("b"), "threads"_a);
    nb::class_<Convolution>(module, "Convolution")
        .def(
            "__init__",
            [](Convolution* self, uint32_t images, uint32_t channels, const std::array<int32_t, 6>& down,
               const std::array<int32_t, 6>& across,
               bool channels_last) { *self = {images, channels, read_axis(down), read_axis(across), channels_last}; },
            "images"_a, "channels"_a, "down"_a, "across"_a, "channels_last"_a);
    nb::class_<FeedForward>(module, "FeedForward")
        .def(
            "__init__",
            [](FeedForward* self, Activation activation, bool gated) {
                require(!gated || activation != Activation::none, "a gate needs an activation");
                *self = {activation == Activation::none, activation, gated};
            },
            "activation"_a, "gated"_a);
    nb::class_<Layer>(module, "Layer")
        .def(
            "__init__",
            [](Layer* self, const Array& positions, int64_t out_features, int64_t in_features, std::array<int, 2> block,
               const std::string& variant, bool pairs) {
                new (self)
                    Layer(read_pattern(positions, out_features, in_features, {block[0], block[1]}), variant, pairs);
            },
            array("positions"), "out_features"_a, "in_features"_a, "block"_a, "variant"_a, "pairs"_a = false)
        .def("forward", forward, array("x"), array("values"), array("bias").none(), array("y"), "threads"_a,
             "conv"_a.none() = nb::none(), "part"_a.none() = nb::none())
        .def("backward", backward, array("grad"), array("x"), array("values"), array("grad_x").none(),
             array("grad_values").none(), array("grad_bias").none(), "threads"_a, "conv"_a.none() = nb::none(),
             "part"_a.none() = nb::none());
}

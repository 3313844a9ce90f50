// The Python module's classes for inference. It checks every size, and keeps alive the arrays that the kernels read in
// place.
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "arrays.h"
#include "inference/stack.h"

namespace regrow::inference {
namespace {

Weights weights_of(const Array& values, const Array& positions, const Array& scales, const Array& bias, int64_t outputs,
                   int64_t inputs, Shape block) {
    const int64_t count = positions.is_valid() ? positions.size() : 0;
    const int64_t size = count ? count * block.outputs * block.inputs : outputs * inputs;
    return {outputs,
            inputs,
            block,
            count ? checked<int64_t>("positions", positions, count) : nullptr,
            count,
            scales.is_valid() ? nullptr : checked<float>("values", values, size),
            scales.is_valid() ? checked<int8_t>("values", values, size) : nullptr,
            checked<float>("scales", scales, outputs),
            checked<float>("bias", bias, outputs)};
}

struct HeldLinear {
    HeldLinear(const Array& values, const Array& positions, const Array& scales, const Array& bias, int64_t outputs,
               int64_t inputs, std::array<int, 2> block, const std::string& variant)
        : arrays{values, scales, bias},
          linear(weights_of(values, positions, scales, bias, outputs, inputs, {block[0], block[1]}),
                 variant_for(variant)) {}

    void forward(const Array& x, const Array& y, int threads) {
        const Matrix& matrix = linear.matrix();
        const int64_t rows = x.size() / matrix.inputs;
        const float* const from = checked<float>("x", x, rows * matrix.inputs);
        float* const to = checked<float>("y", y, rows * matrix.outputs);
        nb::gil_scoped_release unlocked;
        linear.forward(from, rows, to, threads);
    }

    Array arrays[3];
    Linear linear;
};

struct HeldNorm {
    HeldNorm(const Array& weight, const Array& bias, float epsilon, bool centred)
        : weight(weight), bias(bias), epsilon(epsilon), centred(centred) {}

    Norm of_width(int64_t width) const {
        return {checked<float>("weight", weight, width), checked<float>("bias", bias, width), epsilon, centred};
    }

    Array weight, bias;
    float epsilon;
    bool centred;
};

using Shared = std::shared_ptr<HeldLinear>;

struct HeldStack {
    HeldStack(int64_t width, int64_t heads, int64_t key_heads, int64_t head_size, bool norms_first,
              Activation activation, bool causal, const std::string& variant)
        : stack({width, heads, key_heads, head_size, norms_first, activation}, causal, variant_for(variant)) {}

    void add(const std::vector<Shared>& projections, Shared mix, Shared gate, Shared up, Shared down,
             const HeldNorm& first, const HeldNorm& second, float scale) {
        std::vector<Linear*> parts;
        for (const Shared& projection : projections) {
            if (projection) parts.push_back(&linears.emplace_back(projection)->linear);
        }
        linears.insert(linears.end(), {mix, gate, up, down});
        norms.insert(norms.end(), {first, second});
        const int64_t width = stack.shape().width;
        stack.add(parts, mix->linear, gate ? &gate->linear : nullptr, up->linear, down->linear, first.of_width(width),
                  second.of_width(width), scale);
    }

    void run(const Array& x, const Array& y, const Array& mask, const Array& skippable, const Array& cosines,
             const Array& sines, const Array& cache, int64_t past, int threads) const {
        const Architecture& shape = stack.shape();
        if (x.ndim() != 3 || !x.size() || !stack.depth() || cosines.is_valid() != sines.is_valid() ||
            mask.is_valid() != skippable.is_valid())
            throw std::invalid_argument(
                "a stack needs layers, [samples, length, width], and both or neither of each pair");
        const int64_t samples = x.shape(0), length = x.shape(1), rows = samples * length;
        const int64_t slot = stack.depth() * 2 * samples * shape.key_heads * shape.head_size;
        const int64_t capacity = cache.is_valid() ? cache.size() / slot : length;
        if (past < 0 || past + length > capacity) throw std::invalid_argument("the cache has no room for these tokens");
        const Request request{samples,
                              length,
                              past,
                              checked<float>("x", x, rows * shape.width),
                              checked<float>("y", y, rows * shape.width),
                              checked<bool>("mask", mask, samples * (past + length)),
                              checked<bool>("skippable", skippable, rows),
                              checked<float>("cosines", cosines, rows * shape.head_size),
                              checked<float>("sines", sines, rows * shape.head_size),
                              checked<float>("cache", cache, slot * capacity),
                              capacity};
        nb::gil_scoped_release unlocked;
        stack.run(request, threads);
    }

    std::vector<Shared> linears;
    std::vector<HeldNorm> norms;
    Stack stack;
};

// Rows of an embedding, widened. This is too little work for a kernel, but PyTorch would take three calls.
void look_up(const Array& values, const Array& scales, const Array& indices, const Array& rows) {
    const int64_t count = indices.size(), size = scales.size(), width = size ? values.size() / size : 0;
    const int8_t* const table = checked<int8_t>("values", values, size * width);
    const float* const factors = checked<float>("scales", scales, size);
    const int64_t* const wanted = checked<int64_t>("indices", indices, count);
    float* const to = checked<float>("rows", rows, count * width);
    nb::gil_scoped_release unlocked;
    for (int64_t i = 0; i < count; ++i) {
        const int64_t row = wanted[i];
        if (row < 0 || row >= size) throw std::out_of_range("index out of range in an embedding");
        const int8_t* __restrict const from = table + row * width;
        const float factor = factors[row];
        for (int64_t j = 0; j < width; ++j) to[i * width + j] = from[j] * factor;
    }
}

}  // namespace

void define(nb::module_& module) {
    module.def("look_up", look_up, array("values"), array("scales"), array("indices"), array("rows"));
    nb::class_<HeldLinear>(module, "Linear")
        .def(nb::init<const Array&, const Array&, const Array&, const Array&, int64_t, int64_t, std::array<int, 2>,
                      const std::string&>(),
             array("values"), array("positions").none(), array("scales").none(), array("bias").none(), "outputs"_a,
             "inputs"_a, "block"_a, "variant"_a)
        .def("forward", &HeldLinear::forward, array("x"), array("y"), "threads"_a);
    nb::class_<HeldNorm>(module, "Norm")
        .def(nb::init<const Array&, const Array&, float, bool>(), array("weight"), array("bias").none(), "epsilon"_a,
             "centred"_a);
    nb::class_<HeldStack>(module, "Stack")
        .def(nb::init<int64_t, int64_t, int64_t, int64_t, bool, Activation, bool, const std::string&>(), "width"_a,
             "heads"_a, "key_heads"_a, "head_size"_a, "norms_first"_a, "activation"_a, "causal"_a, "variant"_a)
        .def("add", &HeldStack::add, "projections"_a, "mix"_a, "gate"_a.none(), "up"_a, "down"_a, "first"_a, "second"_a,
             "scale"_a)
        .def("run", &HeldStack::run, array("x"), array("y"), array("mask").none(), array("skippable").none(),
             array("cosines").none(), array("sines").none(), array("cache").none(), "past"_a, "threads"_a);
}

}  // namespace regrow::inference

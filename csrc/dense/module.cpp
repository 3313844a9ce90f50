// The Python module's functions for the dense parts of a training step.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "arrays.h"
#include "layer.h"
#include "dense/kernels.h"

namespace regrow::dense {
namespace {

using Strided = nb::ndarray<nb::ndim<4>, nb::device::cpu>;
using Three = std::array<Strided, 3>;
using ShareAndSeed = std::pair<float, uint64_t>;
using NormSettings = std::pair<float, bool>;  // epsilon, and whether it centres

const Variant& variant_for(const std::string& name) {
    require_variant(name);
#ifdef REGROW_X86
    if (name != "portable") return name == "avx2" ? avx2 : avx512;
#endif
    return portable;
}

Dropout dropout_of(ShareAndSeed given) {
    require(0 <= given.first && given.first < 1, "the share to drop must be at least 0 and below 1");
    return {given.first, given.second};
}

Heads heads_of(const Strided& array, const Attention& op, int64_t heads) {
    const int64_t shape[] = {op.batch, op.tokens, heads, op.features};
    require(dtype_of(array) == op.dtype && std::equal(shape, shape + 4, array.shape_ptr()),
            "the arrays of attention must agree in dtype, batch, tokens and features");
    require(array.stride(3) == 1 || op.features == 1, "the features of a head must be contiguous");
    return {array.data(), array.stride(0), array.stride(1), array.stride(2)};
}

// With `grads` it is the backward pass, and `output` is the output's gradient.
void attend(const Three& inputs, const Strided& output, const std::optional<Three>& grads, const Array& mask,
            const Array& turns, bool halves, float scale, bool causal, ShareAndSeed dropout, bool pairs,
            const std::string& variant, int threads) {
    const int64_t* const shape = inputs[0].shape_ptr();
    Attention op{};
    op.dtype = dtype_of(inputs[0]);
    require(!pairs || has_pairs(variant), "these kernels cannot multiply pairs here");
    op.paired = pairs && op.dtype == Dtype::bfloat16;
    op.batch = shape[0], op.tokens = shape[1], op.heads = shape[2], op.features = shape[3];
    op.key_heads = inputs[1].shape(2);
    require(op.key_heads > 0 && op.heads % op.key_heads == 0, "the heads of keys must divide those of queries");
    op.scale = scale, op.causal = causal, op.dropout = dropout_of(dropout);
    if (mask.is_valid()) {
        require(mask.ndim() == 3, "the mask must be [batch, queries, keys]");
        op.mask_batch = mask.shape(0) == 1 ? 1 : op.batch, op.mask_queries = mask.shape(1) == 1 ? 1 : op.tokens;
        op.mask = checked<bool>("mask", mask, op.mask_batch * op.mask_queries * op.tokens);
    }
    require(!turns.is_valid() || op.features % 2 == 0, "only an even number of features can be rotated");
    op.turns = checked<float>("turns", turns, op.tokens * op.features), op.halves = halves;
    const auto three = [&](const Three& arrays, Heads& queries, Heads& keys, Heads& values) {
        queries = heads_of(arrays[0], op, op.heads);
        keys = heads_of(arrays[1], op, op.key_heads);
        values = heads_of(arrays[2], op, op.key_heads);
    };
    three(inputs, op.queries, op.keys, op.values);
    if (grads) three(*grads, op.grad_queries, op.grad_keys, op.grad_values);
    op.output = heads_of(output, op, op.heads);
    const Variant& kernels = variant_for(variant);
    nb::gil_scoped_release unlocked;
    if (output.size()) kernels.attend(op, threads);
}

// The dtypes and sizes, from arrays whose last dimension is the width, and the settings.
AddNorm add_norm_of(const Array& like, const Array& branch, const Array& normed, const Array& weight, NormSettings norm,
                    ShareAndSeed dropout) {
    require(like.ndim() > 0 && like.shape(like.ndim() - 1) > 0, "rows must have a width");
    AddNorm op{};
    op.dtype = dtype_of(like);
    op.branch_dtype = dtype_of(branch.is_valid() ? branch : like);
    op.normed_dtype = dtype_of(normed.is_valid() ? normed : like);
    op.width = like.shape(like.ndim() - 1);
    op.rows = like.size() / op.width;
    op.dropout = dropout_of(dropout);
    op.weight = checked<float>("weight", weight, op.width);
    op.epsilon = norm.first, op.centres = norm.second;
    return op;
}

void add_norm(const Array& x, const Array& branch, const Array& weight, const Array& bias, const Array& sum,
              const Array& normed, NormSettings norm, ShareAndSeed dropout, const std::string& variant, int threads) {
    require((x.is_valid() || branch.is_valid()) && branch.is_valid() == sum.is_valid() &&
                weight.is_valid() == normed.is_valid(),
            "a branch needs a sum, and a weight a normed result");
    AddNorm op = add_norm_of(sum.is_valid() ? sum : x, branch, normed, weight, norm, dropout);
    const Size size{op.rows, op.width};
    op.bias = checked<float>("bias", bias, op.width);
    op.x = checked("x", x, op.dtype, size);
    op.branch = checked("branch", branch, op.branch_dtype, size);
    op.sum = checked("sum", sum, op.dtype, size);
    op.normed = checked("normed", normed, op.normed_dtype, size);
    const Variant& kernels = variant_for(variant);
    nb::gil_scoped_release unlocked;
    kernels.add_norm(op, threads);
}

void add_norm_backward(const Array& sum, const Array& weight, const Array& grad_sum, const Array& grad_normed,
                       const Array& grad_x, const Array& grad_branch, const Array& grad_weight, const Array& grad_bias,
                       NormSettings norm, ShareAndSeed dropout, const std::string& variant, int threads) {
    AddNorm op = add_norm_of(sum, grad_branch, grad_normed, weight, norm, dropout);
    const Size size{op.rows, op.width};
    op.x = sum.data();
    const AddNormGradients grads{checked("grad_sum", grad_sum, op.dtype, size),
                                 checked("grad_normed", grad_normed, op.normed_dtype, size),
                                 checked("grad_x", grad_x, op.dtype, size),
                                 checked("grad_branch", grad_branch, op.branch_dtype, size),
                                 checked<float>("grad_weight", grad_weight, op.width),
                                 checked<float>("grad_bias", grad_bias, op.width)};
    const Variant& kernels = variant_for(variant);
    nb::gil_scoped_release unlocked;
    kernels.add_norm_backward(op, grads, threads);
}

void activate(Activation kind, const Array& x, const Array& grad, const Array& result, const std::string& variant,
              int threads) {
    const Dtype dtype = dtype_of(x);
    const Size size{int64_t(x.size()), 1};
    const Activate op{
        dtype, kind, size.count, x.data(), checked("grad", grad, dtype, size), checked("result", result, dtype, size)};
    const Variant& kernels = variant_for(variant);
    nb::gil_scoped_release unlocked;
    kernels.activate(op, threads);
}

void adam(const Array& grad, const std::array<Array, 3>& arrays, const Array& weight_noise, const Array& mean_noise,
          const Array& square_noise, float coupled_decay, float shrink, std::pair<double, double> betas, float rate,
          float root_scale, float epsilon, const std::string& variant, int threads) {
    const int64_t size = grad.size();
    const auto stored = [&](const Array& array, const Array& noise) {
        const Dtype dtype = dtype_of(array);
        return Stored{dtype, checked("a stored vector", array, dtype, {size, 1}), checked<float>("noise", noise, size)};
    };
    Adam op{};
    op.size = size, op.grad = checked<float>("grad", grad, size);
    op.weight = stored(arrays[0], weight_noise);
    op.mean = stored(arrays[1], mean_noise);
    op.square = stored(arrays[2], square_noise);
    op.coupled_decay = coupled_decay, op.shrink = shrink;
    op.mean_share = 1 - betas.first, op.square_decay = betas.second, op.square_share = 1 - betas.second;
    op.rate = rate, op.root_scale = root_scale, op.epsilon = epsilon;
    const Variant& kernels = variant_for(variant);
    nb::gil_scoped_release unlocked;
    kernels.adam(op, threads);
}

}  // namespace

void define(nb::module_& module) {
    module.def("adam", adam, array("grad"), array("stored"), array("weight_noise").none(), array("mean_noise").none(),
               array("square_noise").none(), "coupled_decay"_a, "shrink"_a, "betas"_a, "rate"_a, "root_scale"_a,
               "epsilon"_a, "variant"_a, "threads"_a);
    module.def("attend", attend, array("inputs"), array("output"), array("grads").none(), array("mask").none(),
               array("turns").none(), "halves"_a, "scale"_a, "causal"_a, "dropout"_a, "pairs"_a, "variant"_a,
               "threads"_a);
    module.def("add_norm", add_norm, array("x").none(), array("branch").none(), array("weight").none(),
               array("bias").none(), array("sum").none(), array("normed").none(), "norm"_a, "dropout"_a, "variant"_a,
               "threads"_a);
    module.def("add_norm_backward", add_norm_backward, array("sum"), array("weight"), array("grad_sum").none(),
               array("grad_normed"), array("grad_x"), array("grad_branch").none(), array("grad_weight"),
               array("grad_bias"), "norm"_a, "dropout"_a, "variant"_a, "threads"_a);
    module.def("activate", activate, "kind"_a, array("x"), array("grad").none(), array("result"), "variant"_a,
               "threads"_a);
}

}  // namespace regrow::dense

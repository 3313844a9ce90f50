// The kernels against plain loops in double precision, without Python, so that an emulator can run them.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "dense/kernels.h"
#include "inference/linear.h"
#include "layer.h"

namespace regrow {
namespace {

std::mt19937 engine(0);

int64_t draw(int64_t least, int64_t most) { return least + engine() % (most - least + 1); }
int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Random numbers of either sign, from 1/4 to 2.
class Array {
public:
    Array(Dtype dtype, int64_t count)
        : fraction_(dtype == Dtype::float32    ? 23
                    : dtype == Dtype::bfloat16 ? 7
                                               : 10),
          exponent_(dtype == Dtype::float16 ? 5 : 8),
          size_((1 + exponent_ + fraction_) / 8),
          bytes_(count * size_) {
        for (int64_t i = 0; i < count; ++i) {
            const uint32_t bits =
                (draw(0, 1) << exponent_ | (bias() - draw(0, 2))) << fraction_ | draw(0, (1 << fraction_) - 1);
            std::memcpy(&bytes_[i * size_], &bits, size_);
        }
    }

    void* data() { return bytes_.data(); }

    std::vector<double> numbers() const {
        std::vector<double> numbers;
        for (size_t i = 0; i < bytes_.size(); i += size_) {
            uint32_t bits = 0;
            std::memcpy(&bits, &bytes_[i], size_);
            const int exponent = bits >> fraction_ & ((1 << exponent_) - 1);
            const int digits = (bits & ((1 << fraction_) - 1)) | (exponent > 0) << fraction_;
            numbers.push_back(
                std::ldexp(bits >> (8 * size_ - 1) ? -digits : digits, std::max(exponent, 1) - bias() - fraction_));
        }
        return numbers;
    }

    bool matches(const std::vector<double>& expected) const {
        const std::vector<double> got = numbers();
        return std::equal(got.begin(), got.end(), expected.begin(), expected.end(), [&](double a, double b) {
            return std::abs(a - b) <= 3e-4 + std::ldexp(std::abs(b), -fraction_);
        });
    }

private:
    int bias() const { return (1 << (exponent_ - 1)) - 1; }

    int fraction_, exponent_, size_;
    std::vector<char> bytes_;
};

struct Case {
    Dtype dtype;
    Shape block;
    int percent;
    int64_t outputs;
    Convolution conv;
    bool linear;  // then `conv` is the same layer on images of one pixel

    int64_t period() const { return ceil_div(conv.channels, block.inputs) * block.inputs; }
    int64_t area() const { return block.outputs * block.inputs; }
    int64_t width() const { return conv.down.kernel * conv.across.kernel * period(); }
    int64_t pixels_in() const { return conv.down.input * conv.across.input; }
    int64_t pixels_out() const { return conv.down.output * conv.across.output; }

    int64_t at(int64_t image, int64_t channel, int64_t channels, int64_t pixel, int64_t pixels) const {
        return image * channels * pixels + (conv.channels_last ? pixel * channels + channel : channel * pixels + pixel);
    }
};

// Call `visit(input, weight, output)` with the places of the factors and the result of each multiplication.
template <class Visit>
void for_each_product(const Case& c, const std::vector<int32_t>& positions, Visit visit) {
    const Axis &down = c.conv.down, &across = c.conv.across;
    for (int64_t weight = 0; weight < int64_t(positions.size()) * c.area(); ++weight) {
        const int64_t corner = int64_t(positions[weight / c.area()]) * c.block.inputs;
        const int64_t output = corner / c.width() * c.block.outputs + weight / c.block.inputs % c.block.outputs;
        const int64_t column = corner % c.width() + weight % c.block.inputs;
        const int64_t tap = column / c.period(), channel = column % c.period();
        if (output >= c.outputs || channel >= c.conv.channels) continue;
        for (int64_t pixel = 0; pixel < c.pixels_out(); ++pixel) {
            const int64_t y = pixel / across.output * down.stride + tap / across.kernel * down.dilation - down.padding;
            const int64_t x =
                pixel % across.output * across.stride + tap % across.kernel * across.dilation - across.padding;
            if (y < 0 || y >= down.input || x < 0 || x >= across.input) continue;
            for (int64_t image = 0; image < c.conv.images; ++image) {
                visit(c.at(image, channel, c.conv.channels, y * across.input + x, c.pixels_in()), weight,
                      c.at(image, output, c.outputs, pixel, c.pixels_out()));
            }
        }
    }
}

bool passes(const Case& c, const std::string& variant) {
    std::vector<int32_t> positions;
    for (int32_t i = 0; i < ceil_div(c.outputs, c.block.outputs) * c.width() / c.block.inputs; ++i) {
        if (i == 0 || draw(1, 100) <= c.percent) positions.push_back(i);
    }
    const int64_t rows = c.conv.images * c.pixels_out(), weights = positions.size() * c.area();
    Array x(c.dtype, c.conv.images * c.pixels_in() * c.conv.channels), values(c.dtype, weights),
        bias(c.dtype, c.outputs);
    Array grad(c.dtype, rows * c.outputs), y = grad, grad_x = x, grad_values = values, grad_bias = bias;

    const int64_t inputs = c.linear ? c.conv.channels : c.width();
    Layer layer(OwnedPattern(positions.data(), positions.size(), c.outputs, inputs, c.block), variant,
                has_pairs(variant));
    const Convolution* const conv = c.linear ? nullptr : &c.conv;
    layer.run(false, {c.dtype, rows, x.data(), values.data(), bias.data(), nullptr, y.data(), nullptr, nullptr}, conv,
              3);
    layer.run(true,
              {c.dtype, rows, grad.data(), values.data(), nullptr, x.data(), grad_x.data(), grad_values.data(),
               grad_bias.data()},
              conv, 3);

    const std::vector<double> xs = x.numbers(), ws = values.numbers(), bs = bias.numbers(), gs = grad.numbers();
    std::vector<double> ys(gs.size()), dxs(xs.size()), dws(ws.size()), dbs(bs.size());
    for (size_t i = 0; i < ys.size(); ++i) {
        const int64_t channel = (c.conv.channels_last ? i : i / c.pixels_out()) % c.outputs;
        ys[i] = bs[channel];
        dbs[channel] += gs[i];
    }
    for_each_product(c, positions, [&](int64_t input, int64_t weight, int64_t output) {
        ys[output] += xs[input] * ws[weight];
        dxs[input] += gs[output] * ws[weight];
        dws[weight] += gs[output] * xs[input];
    });
    return y.matches(ys) && grad_x.matches(dxs) && grad_values.matches(dws) && grad_bias.matches(dbs);
}

Axis draw_axis(int64_t most) {
    Axis axis{0, 0, draw(1, most), draw(1, most), draw(1, most), draw(0, most - 1)};
    const int64_t beyond = draw(0, 12);
    axis.input = (axis.kernel - 1) * axis.dilation + 1 + beyond;
    axis.output = (beyond + 2 * axis.padding) / axis.stride + 1;
    return axis;
}

// With scales of 1, and inputs that span 0 to 254, an int8 layer gives the exact product. A block of 0 is dense.
bool int8_passes(Shape block, int64_t rows, const std::string& variant) {
    const int64_t outputs = draw(1, 150), inputs = draw(2, 700);
    const bool dense = !block.outputs;
    if (dense) block = {1, 1};
    const int64_t across = (inputs + block.inputs - 1) / block.inputs;
    std::vector<int64_t> positions;
    std::vector<int8_t> bytes;
    std::vector<float> x(rows * inputs), y(rows * outputs), expected(y.size()), scales(outputs, 1);
    for (size_t i = 0; i < x.size(); ++i) x[i] = i % inputs ? draw(0, 254) : 254;
    for (int64_t position = 0; position / across * block.outputs < outputs; ++position) {
        if (!dense && position && draw(0, 4)) continue;
        positions.push_back(position);
        for (int i = 0; i < block.outputs * block.inputs; ++i) {
            const int64_t output = position / across * block.outputs + i / block.inputs;
            const int64_t input = position % across * block.inputs + i % block.inputs;
            bytes.push_back(output < outputs && input < inputs ? draw(0, 126) - 63 : 0);
            for (int64_t row = 0; row < rows && bytes.back(); ++row)
                expected[row * outputs + output] += bytes.back() * x[row * inputs + input];
        }
    }
    const inference::Weights weights{
        outputs,      inputs,        block,  dense ? nullptr : positions.data(), int64_t(positions.size()), nullptr,
        bytes.data(), scales.data(), nullptr};
    inference::Linear(weights, inference::variant_for(variant)).forward(x.data(), rows, y.data(), 1);
    return y == expected;
}

// One causal head, forward and backward.
bool attention_passes(Dtype dtype, int64_t tokens, int64_t features) {
    Array q(dtype, tokens * features), k(dtype, tokens * features), v(dtype, tokens * features);
    Array grad(dtype, tokens * features), y = q, dq = q, dk = q, dv = q;
    const auto heads = [&](Array& array) { return dense::Heads{array.data(), 0, features, 0}; };
    dense::Attention op{};
    op.dtype = dtype, op.batch = op.heads = op.key_heads = 1, op.tokens = tokens, op.features = features;
    op.scale = 0.125, op.causal = true;
    op.queries = heads(q), op.keys = heads(k), op.values = heads(v), op.output = heads(y);
    dense::portable.attend(op, 1);
    op.output = heads(grad), op.grad_queries = heads(dq), op.grad_keys = heads(dk), op.grad_values = heads(dv);
    dense::portable.attend(op, 1);

    const std::vector<double> qs = q.numbers(), ks = k.numbers(), vs = v.numbers(), gs = grad.numbers();
    std::vector<double> ys(qs.size()), dqs = ys, dks = ys, dvs = ys;
    for (int64_t i = 0; i < tokens; ++i) {
        const auto dot = [&](const std::vector<double>& a, const std::vector<double>& b, int64_t j) {
            return std::inner_product(&a[i * features], &a[i * features] + features, &b[j * features], 0.0);
        };
        double total = 0, along = 0;
        for (int64_t j = 0; j <= i; ++j) total += std::exp(dot(qs, ks, j) / 8);
        for (int64_t j = 0; j <= i; ++j) along += std::exp(dot(qs, ks, j) / 8) / total * dot(gs, vs, j);
        for (int64_t j = 0; j <= i; ++j) {
            const double weight = std::exp(dot(qs, ks, j) / 8) / total, slope = weight * (dot(gs, vs, j) - along) / 8;
            for (int64_t query = i * features, key = j * features; query < (i + 1) * features; ++query, ++key) {
                ys[query] += weight * vs[key], dvs[key] += weight * gs[query];
                dqs[query] += slope * ks[key], dks[key] += slope * qs[query];
            }
        }
    }
    return y.matches(ys) && dq.matches(dqs) && dk.matches(dks) && dv.matches(dvs);
}

std::vector<Case> cases() {
    constexpr Axis kPixel{1, 1, 1, 1, 1, 0};
    std::vector<Case> cases;
    for (const Dtype dtype : {Dtype::float32, Dtype::bfloat16, Dtype::float16}) {
        for (const Shape block : {Shape{1, 1}, {4, 1}, {4, 4}, {8, 8}, {16, 16}, {32, 32}, {64, 64}}) {
            for (const int64_t rows : {1, 3, 4, 7, 21, 70, 270}) {
                const auto add = [&](int percent, int64_t outputs, int64_t inputs) {
                    cases.push_back({dtype, block, percent, outputs, {rows, inputs, kPixel, kPixel, true}, true});
                };
                add(30, draw(1, 150), draw(1, 150));
                add(3, draw(1, 900), draw(1, 900));
                if (block.inputs == 1) add(90, draw(240, 256), draw(120, 128));
                if (rows < 70) add(90, 256 - block.outputs % 64, 128 - block.inputs % 32);
            }
            for (const int64_t most : {1, 2, 3, 3}) {
                for (const bool last : {false, true})
                    cases.push_back({dtype,
                                     block,
                                     30,
                                     draw(1, 40),
                                     {draw(1, 9), draw(1, 40), draw_axis(most), draw_axis(most), last},
                                     false});
            }
        }
    }
    return cases;
}

}  // namespace
}  // namespace regrow

int main() {
    int failures = 0;
    const std::vector<regrow::Case> cases = regrow::cases();
    for (const std::string& variant : regrow::variant_names()) {
        for (size_t i = 0; i < cases.size(); ++i) {
            if (passes(cases[i], variant)) continue;
            std::printf("%s: case %zu, at block %d x %d, is wrong\n", variant.c_str(), i, cases[i].block.outputs,
                        cases[i].block.inputs);
            ++failures;
        }
        for (const regrow::Shape block : {regrow::Shape{0, 0}, {1, 1}, {4, 1}, {4, 4}, {16, 16}}) {
            for (const int64_t rows : {1, 3, 21, 40, 70}) {
                if (regrow::int8_passes(block, rows, variant)) continue;
                std::printf("%s: int8 at block %d x %d is wrong\n", variant.c_str(), block.outputs, block.inputs);
                ++failures;
            }
        }
    }
    for (const regrow::Dtype dtype : {regrow::Dtype::float32, regrow::Dtype::bfloat16}) {
        for (const int64_t tokens : {1, 7, 32, 71}) {
            if (regrow::attention_passes(dtype, tokens, 75 - tokens)) continue;
            std::printf("attention on %d tokens is wrong\n", int(tokens));
            ++failures;
        }
    }
    std::printf("%zu cases, %d failures\n", cases.size(), failures);
    return failures != 0;
}

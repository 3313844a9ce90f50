// A convolution as the same product, on rows that are windows onto the input. No window is ever copied but into a
// micro-panel.
#pragma once

#include "linear/macro_kernel.h"

namespace regrow {
namespace {

constexpr int64_t kStageRows = 16 * kNr;  // output pixels: enough that a short last micro-panel matters little

// Call `run` with a batch of images as Rows, one for each pixel.
template <class Run>
void with_images(const Convolution& conv, Array array, int64_t channels, int64_t pixels, Run run) {
    conv.channels_last ? run(Matrix(array, channels)) : run(Planes(array, channels, pixels));
}

constexpr int64_t padded_size(const Axis& axis, int64_t outputs) {
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
}

// What some lines of the output see of the input, as floats, channels last and padded with zeros all round. The lines
// are numbered through the batch. They are whole images, or else part of one. As Rows, it has a window for each pixel
// of those lines, and writing a window adds to it.
class Stage final : public Rows {
public:
    Stage(const Convolution& conv, int64_t period, Range lines, float* memory)
        : conv_(conv), period_(period), memory_(memory) {
        images_ = {lines.begin / conv.down.output, ceil_div(lines.end, conv.down.output)};
        first_line_ = lines.begin % conv.down.output;
        height_ = padded_size(conv.down, lines.size() / images_.size());
        width_ = padded_size(conv.across, conv.across.output);
    }

    // For so many lines, a spare pixel and a micro-panel of the input's pixels.
    static int64_t floats(const Convolution& conv, int64_t period, int64_t lines) {
        return Stage(conv, period, {0, lines}, nullptr).size() + round_up(period, kWidth) + conv.channels * kNr;
    }

    void clear() const { zero(memory_, size()); }

    void fill(const Rows& input) const {
        clear();
        const Range seen{max(0, top()), min(conv_.down.input, top() + height_)};
        for_each_micro_panel(seen, [&](MicroPanel micro, const int64_t* offsets, Vec* packed) {
            input.pack(micro, {0, conv_.channels}, packed);
            regrow::unpack<false, float>(micro, packed, nullptr, {memory_, offsets, conv_.channels});
        });
    }

    // Only of whole images.
    void drain(const Rows& input) const {
        zero(memory_ + size(), period_);
        for_each_micro_panel({0, conv_.down.input}, [&](MicroPanel micro, const int64_t* offsets, Vec* packed) {
            regrow::pack<float>(micro, {memory_, offsets, conv_.channels}, packed);
            input.unpack(micro, {0, conv_.channels}, packed);
        });
    }

    void pack(MicroPanel micro, Range features, Vec* to) const override {
        for_each_tap<const float>(micro, features, to, [&](auto patch, Vec* at) { regrow::pack(micro, patch, at); });
    }

    void pack_shallow(MicroPanel micro, int depth, Range features, Vec* to) const override {
        if (period_ % kWidth != 0) return Rows::pack_shallow(micro, depth, features, to);  // a vector may span two taps
        for_each_tap<const float>(micro, features, to,
                                  [&](auto patch, Vec* at) { regrow::pack_shallow(micro, depth, patch, at); });
    }

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        for_each_tap<float>(micro, features, from,
                            [&](auto patch, Vec* at) { regrow::unpack<true, float>(micro, at, nullptr, patch); });
    }

private:
    int64_t size() const { return round_up(images_.size() * height_ * width_ * period_, kWidth); }
    int64_t top() const { return first_line_ * conv_.down.stride - conv_.down.padding; }  // a line of the input

    int64_t offset(int64_t image, int64_t y, int64_t x) const {
        return (((image - images_.begin) * height_ + y) * width_ + x) * period_;
    }

    // Call `move(micro, offsets, packed)` for the input's pixels in these lines of each image. Those that no window
    // reaches share a spare pixel after the last.
    template <class Move>
    void for_each_micro_panel(Range lines, Move move) const {
        const int64_t width = conv_.across.input;
        Vec* const packed = reinterpret_cast<Vec*>(memory_ + size() + round_up(period_, kWidth));
        for (int64_t image = images_.begin; image < images_.end; ++image) {
            const int64_t start = image * conv_.down.input * width, end = start + lines.end * width;
            for (int64_t first = start + lines.begin * width; first < end; first += kNr) {
                const MicroPanel micro = micro_panel_at(first, end);
                int64_t offsets[kNr];
                for (int64_t i = 0; i < micro.rows; ++i) {
                    const int64_t y = (first - start + i) / width - top();
                    const int64_t x = (first - start + i) % width + conv_.across.padding;
                    offsets[i] = y < height_ && x < width_ ? offset(image, y, x) : size();
                }
                move(micro, offsets, packed);
            }
        }
    }

    // Call `move(patch, packed)` for each stretch of features that is contiguous in every window.
    template <class T, class Move>
    void for_each_tap(MicroPanel micro, Range features, Vec* packed, Move move) const {
        const Axis &down = conv_.down, &across = conv_.across;
        int64_t offsets[kNr];
        int64_t x = micro.first % across.output, y = micro.first / across.output % down.output;
        int64_t image = micro.first / across.output / down.output;
        for (int64_t i = 0; i < micro.rows; ++i) {
            offsets[i] = offset(image, (y - first_line_) * down.stride, x * across.stride);
            if (++x == across.output) x = 0, ++y;
            if (y == down.output) y = 0, ++image;
        }
        const int64_t stretch = across.dilation == 1 ? across.kernel * period_ : period_;
        for (int64_t feature = features.begin, count; feature < features.end; feature += count) {
            const int64_t tap = feature / period_;
            const int64_t pixel = tap / across.kernel * down.dilation * width_ + tap % across.kernel * across.dilation;
            count = min(features.end - feature, stretch - feature % stretch);
            move(Patch<T>{memory_ + pixel * period_ + feature % period_, offsets, count},
                 packed + (feature - features.begin) * micro.vectors);
        }
    }

    const Convolution& conv_;
    int64_t period_;
    float* memory_;
    Range images_;
    int64_t first_line_, height_, width_;
};

// Room for so many Stages of so many lines each.
float* stage_memory(const Job& job, const Convolution& conv, int64_t lines, int64_t stages) {
    return scratch(Scratch::staging, stages * Stage::floats(conv, job.period, lines));
}

// So many images make a stage.
int64_t stage_images(const Convolution& conv) { return ceil_div(kStageRows, conv.down.output * conv.across.output); }

void convolve_forward(const Job& job, const Convolution& conv, const Rows& input, const Rows& output, int threads) {
    const int64_t height = conv.down.output, width = conv.across.output;
    const int64_t cuts = min(height, max(1, height * width / kStageRows));  // of each image
    // The size of a micro-panel decides the order of its sums, so the stages do not follow the threads.
    const int64_t stages = cuts > 1 ? conv.images * cuts : ceil_div(conv.images, stage_images(conv));
    const int64_t parts = min(job.index.panels, ceil_div(threads, max(1, stages)));
    const bool fits_nc = stages == 1 && job.fits_nc();
    run_split(job, {stages, parts, fits_nc}, threads, [&](const Task& task) {
        const Range images = share(conv.images, stages, task.group), cut = share(height, cuts, task.group % cuts);
        const int64_t start = task.group / cuts * height;
        const Range lines =
            cuts > 1 ? Range{start + cut.begin, start + cut.end} : Range{images.begin * height, images.end * height};
        const Stage stage(conv, job.period, lines, stage_memory(job, conv, lines.size(), 1));
        stage.fill(input);
        MacroKernel(job, task, {stage, output, output}, {lines.begin * width, lines.end * width}).run();
    });
}

// Windows overlap, so a task takes whole images and all the panels.
void convolve_backward(const Job& job, const Convolution& conv, const Rows& grad, const Rows& input,
                       const Rows& grad_input, int threads) {
    const int64_t height = conv.down.output, width = conv.across.output;
    const int64_t groups = max(1, min(min(conv.images, job.op.rows / 512), kMaxGroups));
    run_split(job, {groups, 1, false}, threads, [&](const Task& task) {
        const Range own = share(conv.images, groups, task.group);
        const int64_t stages = min(own.size(), max(1, own.size() / stage_images(conv)));
        for (int64_t i = 0; i < stages; ++i) {
            const Range images = share(own.size(), stages, i);
            const Range lines{(own.begin + images.begin) * height, (own.begin + images.end) * height};
            float* const memory = stage_memory(job, conv, lines.size(), 2);
            const Stage seen(conv, job.period, lines, memory);
            const Stage sums(conv, job.period, lines, memory + Stage::floats(conv, job.period, lines.size()));
            if (job.op.grad_values) seen.fill(input);
            if (job.op.product) sums.clear();
            MacroKernel(job, task, {grad, seen, sums}, {lines.begin * width, lines.end * width}).run();
            if (job.op.product) sums.drain(grad_input);
        }
    });
}

constexpr bool is_pointwise(const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0 && axis.input == axis.output;
}

void convolve(const Index& index, const Convolution& conv, const Operands& op, int threads) {
    const int64_t period = index.pattern->in_features / (conv.down.kernel * conv.across.kernel);
    const Job job{index, op, conv.channels, period};
    const bool pointwise = is_pointwise(conv.down) && is_pointwise(conv.across) && period == conv.channels;
    const auto with_side = [&](bool input, Array array, auto run) {
        input ? with_images(conv, array, conv.channels, conv.down.input * conv.across.input, run)
              : with_images(conv, array, index.pattern->out_features, conv.down.output * conv.across.output, run);
    };
    with_side(!index.transposed, {op.dtype, op.source}, [&](const Rows& source) {
        with_side(index.transposed, {op.dtype, op.activations}, [&](const Rows& activations) {
            with_side(index.transposed, {op.dtype, op.product, op.bias}, [&](const Rows& product) {
                if (pointwise) return multiply(job, {source, activations, product}, threads);
                if (index.transposed) return convolve_backward(job, conv, source, activations, product, threads);
                convolve_forward(job, conv, source, product, threads);
            });
        });
    });
}

}  // namespace
}  // namespace regrow

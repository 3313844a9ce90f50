// The operands that have rows, whatever their dtype and wherever the rows lie.
#pragma once

#include "pack/micro_panel.h"
#include "pack/prefetch.h"

namespace regrow {
namespace {

// The functions of micro_panel.h, on a range of features. `to` and `from` point at the first of them.
class Rows {
public:
    virtual void pack(MicroPanel micro, Range features, Vec* to) const = 0;
    virtual void unpack(MicroPanel micro, Range features, Vec* from) const = 0;

    virtual void pack_shallow(MicroPanel micro, int depth, Range features, Vec* to) const {
        pack(micro, features, to);
        make_shallow(micro, depth, features.size(), to);
    }

    // The memory that those would wait for, if any.
    virtual Region region(Range /* rows */, Range /* features */) const { return {}; }
};

// An array of an Operands. `bias`, if any, has its dtype and is added to each row that is written.
struct Array {
    Dtype dtype;
    const void* start;
    const void* bias = nullptr;

    // Call `run(start, bias)` with typed pointers.
    template <class Run>
    void visit(Run run) const {
        with_type(dtype, [&](auto type) {
            using T = decltype(type);
            run(static_cast<T*>(const_cast<void*>(start)), static_cast<const T*>(bias));
        });
    }
};

// Row-major.
class Matrix final : public Rows {
public:
    Matrix(Array array, int64_t width) : array_(array), width_(width) {
        for (int row = 0; row < kNr; ++row) offsets_[row] = row * width;
    }

    void pack(MicroPanel micro, Range features, Vec* to) const override {
        array_.visit([&](const auto* start, auto) { regrow::pack(micro, patch(start, micro, features), to); });
    }

    void pack_shallow(MicroPanel micro, int depth, Range features, Vec* to) const override {
        array_.visit(
            [&](const auto* start, auto) { regrow::pack_shallow(micro, depth, patch(start, micro, features), to); });
    }

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        array_.visit([&](auto* start, auto* bias) {
            regrow::unpack<false>(micro, from, bias ? bias + features.begin : bias, patch(start, micro, features));
        });
    }

    Region region(Range rows, Range features) const override {
        const int64_t size = array_.dtype == Dtype::float32 ? 4 : 2;
        return {static_cast<const char*>(array_.start) + (rows.begin * width_ + features.begin) * size,
                features.size() * size, width_ * size, rows.size()};
    }

private:
    template <class T>
    Patch<T> patch(T* start, MicroPanel micro, Range features) const {
        return {start + micro.first * width_ + features.begin, offsets_, features.size()};
    }

    Array array_;
    int64_t width_, offsets_[kNr];
};

// Images as [images, channels, pixels], with a row for each pixel. They are transposed already.
class Planes final : public Rows {
public:
    Planes(Array array, int64_t channels, int64_t pixels) : array_(array), channels_(channels), pixels_(pixels) {}

    void pack(MicroPanel micro, Range features, Vec* to) const override {
        if (micro.rows < micro.vectors * kWidth) zero(to, features.size() * micro.vectors * kWidth);
        array_.visit([&](const auto* start, auto) {
            for_each_stretch(micro, features, start, to,
                             [](auto* stored, float* packed, int64_t count) { convert(stored, count, packed); });
        });
    }

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        array_.visit([&](auto* start, auto* bias) {
            if (bias) add_bias(micro, features, bias, from);
            for_each_stretch(micro, features, start, from,
                             [](auto* stored, float* packed, int64_t count) { convert(packed, count, stored); });
        });
    }

private:
    // Call `move` for the micro-panel's pixels of each channel of each image.
    template <class T, class Move>
    REGROW_INLINE void for_each_stretch(MicroPanel micro, Range features, T* start, Vec* packed, Move move) const {
        constexpr int kAhead = 8;  // channels: the processor does not follow so long a stride
        for (int64_t row = 0, count; row < micro.rows; row += count) {
            const int64_t image = (micro.first + row) / pixels_, pixel = (micro.first + row) % pixels_;
            count = min(micro.rows - row, pixels_ - pixel);
            for (int64_t i = 0; i < features.size(); ++i) {
                T* const stored = start + (image * channels_ + features.begin + i) * pixels_ + pixel;
                if (i + kAhead < features.size()) {
                    for (int64_t k = count - 1; k >= 0; k -= 64 / sizeof(T))
                        __builtin_prefetch(stored + kAhead * pixels_ + k);
                }
                move(stored, reinterpret_cast<float*>(packed + i * micro.vectors) + row, count);
            }
        }
    }

    Array array_;
    int64_t channels_, pixels_;
};

}  // namespace
}  // namespace regrow

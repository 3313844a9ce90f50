// The hidden rows of a feed-forward block, which stay packed from its first layer to its second, forward and backward.
//
// A micro-panel takes the place that its rows would have in a row-major array, and holds each feature's rows in turn.
// Only the values before the activation are stored: applying it again costs less than a second array would. A gated
// block stores twice the features. The activated first half is multiplied by the second.
#pragma once

#include "base/math.h"
#include "pack/rows.h"

namespace regrow {
namespace {

// Where some of a micro-panel's vectors are stored: a Batch of whole ones, or one with only `count` elements.
struct BatchPlace {
    int64_t at;

    template <class T>
    REGROW_INLINE Batch read(const T* start) const { return load_batch(start + at); }
    template <class T>
    REGROW_INLINE void write(T* start, const Batch& batch) const { store_batch(start + at, batch); }
};

struct VecPlace {
    int64_t at, count;

    template <class T>
    REGROW_INLINE Vec read(const T* start) const { return load(start + at, count); }
    template <class T>
    REGROW_INLINE void write(T* start, Vec v) const { store(start + at, v, count); }
};

template <class V>
REGROW_INLINE V times(V a, V b) {
    return each(REGROW_STEP((Vec a, Vec b), a * b), a, b);
}

class Hidden : public Rows {
public:
    // `features` are those that the layer sees.
    Hidden(Array array, int64_t features, FeedForward part)
        : array_(array), width_(features << part.gated), second_half_(part.gated ? features : 0), part_(part) {}

    // Every activation keeps a zero, so rows past the micro-panel's last become zeros.
    void pack(MicroPanel micro, Range features, Vec* to) const override {
        array_.visit([&](const auto* start, auto) {
            const auto* const other = part_.gated ? start + second_half_ * micro.rows : nullptr;
            with_activation(part_.activation, [&](auto kind) {
                for_each_place(micro, features, to, [=](auto& packed, auto place) REGROW_INLINE_LAMBDA {
                    const auto value = activated<kind>(place.read(start));
                    packed = other ? times(value, place.read(other)) : value;
                });
            });
        });
    }

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        array_.visit([&](auto* start, auto* bias) {
            if (bias) add_bias(micro, features, bias, from);
            for_each_place(micro, features, from,
                           [=](auto& packed, auto place) REGROW_INLINE_LAMBDA { place.write(start, packed); });
        });
    }

    Region region(Range rows, Range features) const override {
        const int64_t size = array_.dtype == Dtype::float32 ? 4 : 2, depth = min(kNr, rows.size());
        return {static_cast<const char*>(array_.start) + (rows.begin * width_ + features.begin * depth) * size,
                features.size() * depth * size, kNr * width_ * size, ceil_div(rows.size(), kNr)};
    }

protected:
    // Call `move(packed, place)` for each Batch of the micro-panel, and for each Vec that is in none.
    template <class Move>
    REGROW_INLINE void for_each_place(MicroPanel micro, Range features, Vec* packed, Move move) const {
        const int64_t start = micro.first * width_ + features.begin * micro.rows;
        const int64_t vectors = features.size() * micro.vectors;
        int64_t i = 0;
        for (; micro.rows == micro.vectors * kWidth && i + kBatchVectors <= vectors; i += kBatchVectors)
            move(*reinterpret_cast<Batch*>(packed + i), BatchPlace{start + i * kWidth});
        for (; i < vectors; ++i) {
            const int64_t row = min(micro.rows, i % micro.vectors * kWidth);
            move(packed[i], VecPlace{start + i / micro.vectors * micro.rows + row, min(kWidth, micro.rows - row)});
        }
    }

    Array array_;
    int64_t width_, second_half_;  // features
    FeedForward part_;
};

// What is written to it goes back through the activation, whose inputs were `hidden`.
class HiddenGradient final : public Hidden {
public:
    HiddenGradient(Array array, int64_t features, FeedForward part, const void* hidden)
        : Hidden(array, features, part), hidden_(hidden) {}

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        const int64_t other = second_half_ * micro.rows;
        array_.visit([&](auto* start, auto* typed) {
            const auto* const hidden = static_cast<decltype(typed)>(hidden_);
            with_activation(part_.activation, [&](auto kind) {
                if (other) {
                    for_each_place(micro, features, from, [=](auto& grad, auto place) REGROW_INLINE_LAMBDA {
                        place.write(start + other, times(grad, activated<kind>(place.read(hidden))));
                        grad = times(grad, place.read(hidden + other));
                    });
                }
                for_each_place(micro, features, from, [=](auto& grad, auto place) REGROW_INLINE_LAMBDA {
                    place.write(start, activated_backward<kind>(grad, place.read(hidden)));
                });
            });
        });
    }

private:
    const void* hidden_;
};

}  // namespace
}  // namespace regrow

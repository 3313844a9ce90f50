// The hidden rows of a feed-forward block, which stay packed from its first layer to its second, forward and backward.
//
// A micro-panel takes the place that its rows would have in a row-major array, and holds each feature's rows in turn.
// Only the values before the activation are stored: applying it again costs less than a second array would.
#pragma once

#include "base/math.h"
#include "pack/rows.h"

namespace regrow {
namespace {

class Hidden : public Rows {
public:
    Hidden(Array array, int64_t width, Activation activation) : array_(array), width_(width), activation_(activation) {}

    // Every activation keeps a zero, so rows past the micro-panel's last become zeros.
    void pack(MicroPanel micro, Range features, Vec* to) const override {
        array_.visit([&](const auto* start, auto) {
            with_activation(activation_, [&](auto kind) {
                for_each_vector(micro, features, [=](int64_t i, int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
                    to[i] = activated<kind>(load(start + at, count));
                });
            });
        });
    }

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        array_.visit([&](auto* start, auto* bias) {
            if (bias) add_bias(micro, features, bias, from);
            for_each_vector(micro, features, [=](int64_t i, int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
                store(start + at, from[i], count);
            });
        });
    }

    Region region(Range rows, Range features) const override {
        const int64_t size = array_.dtype == Dtype::float32 ? 4 : 2, depth = min(kNr, rows.size());
        return {static_cast<const char*>(array_.start) + (rows.begin * width_ + features.begin * depth) * size,
                features.size() * depth * size, kNr * width_ * size, ceil_div(rows.size(), kNr)};
    }

protected:
    // Call `move(i, at, count)` for the micro-panel's vector i, of which `count` elements are stored from `at` on.
    template <class Move>
    REGROW_INLINE void for_each_vector(MicroPanel micro, Range features, Move move) const {
        const int64_t start = micro.first * width_ + features.begin * micro.rows;
        for (int64_t i = 0; i < features.size() * micro.vectors; ++i) {
            if (micro.rows == micro.vectors * kWidth) {
                move(i, start + i * kWidth, kWidth);
            } else {
                const int64_t row = min(micro.rows, i % micro.vectors * kWidth);
                move(i, start + i / micro.vectors * micro.rows + row, min(kWidth, micro.rows - row));
            }
        }
    }

    Array array_;
    int64_t width_;
    Activation activation_;
};

// What is written to it goes back through the activation, whose inputs were `hidden`.
class HiddenGradient final : public Hidden {
public:
    HiddenGradient(Array array, int64_t width, Activation activation, const void* hidden)
        : Hidden(array, width, activation), hidden_(hidden) {}

    void unpack(MicroPanel micro, Range features, Vec* from) const override {
        array_.visit([&](auto* start, auto* typed) {
            const auto* const hidden = static_cast<decltype(typed)>(hidden_);
            with_activation(activation_, [&](auto kind) {
                for_each_vector(micro, features, [=](int64_t i, int64_t at, int64_t count) REGROW_INLINE_LAMBDA {
                    store(start + at, activated_backward<kind>(from[i], load(hidden + at, count)), count);
                });
            });
        });
    }

private:
    const void* hidden_;
};

}  // namespace
}  // namespace regrow

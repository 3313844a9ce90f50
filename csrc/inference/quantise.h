// Activations as bytes. Each token has its own scale and zero, so nothing is calibrated and no token affects another.
#pragma once

#include "inference/bytes.h"
#include "inference/panels.h"

namespace regrow::inference {
namespace {

// The largest and the smallest of some numbers and 0. They are compared as integers, which lets a NaN win.
struct Extent {
    Ints high{};
    Bits low = Bits{} + 0x80000000;

    REGROW_INLINE void add(Vec v) { add({Ints(v), Bits(v)}); }

    REGROW_INLINE void add(Extent other) {
        high = high > other.high ? high : other.high;
        low = low > other.low ? low : other.low;
    }
};

struct Quantiser {
    Vec scale, inverse, offset;
    Ints zero;

    Quantiser() = default;

    // 254 steps leave room for both ends to round outwards.
    explicit Quantiser(Extent extent) {
        scale = (Vec(extent.high) - Vec(extent.low) + 1e-30f) / 254;
        inverse = 1 / scale;
        offset = kRounder - Vec(extent.low) * inverse;
        zero = Ints(offset) & 0xff;
    }

    REGROW_INLINE Bytes operator()(Vec v) const { return Bytes(v * inverse + offset) & 0xff; }
};

// A lone token's bytes, and the same as the table that slots look up. Both are followed by zeros.
struct Row {
    uint8_t* bytes;
    Entry* table;

    static constexpr int64_t padded(int64_t features) { return round_up(features, kWindow) + kWindow + sizeof(Bytes); }

    Row(Arena& arena, int64_t features)
        : bytes(reinterpret_cast<uint8_t*>(arena.take(ceil_div(padded(features), sizeof(Vec))))),
          table(reinterpret_cast<Entry*>(arena.take(ceil_div(padded(features) * sizeof(Entry), sizeof(Vec))))) {}

    void complete(int64_t features) const {
        const uint8_t* __restrict const from = bytes;
        Entry* __restrict const to = table;
        __builtin_memset(bytes + features, 0, padded(features) - features);
        for (int64_t i = 0; i < padded(features); ++i) to[i] = from[i] << 8 * (sizeof(Entry) - 1);
    }
};

// What a tile multiplies by one or more matrices. Each form of it is made when the first of them needs it.
class Input {
public:
    Panels floats;
    Quantiser quantisers[kTile];
    Bytes* adjacent;   // [feature / 4][panel], with four features side by side
    Bytes* scattered;  // [feature], narrowed
    Row row;
    bool lone;  // only the first lane of the first panel is a token

    Input(Arena& arena, int64_t most_features)
        : adjacent(reinterpret_cast<Bytes*>(arena.take(round_up(most_features, 4)))),
          scattered(reinterpret_cast<Bytes*>(arena.take(most_features))),
          row(arena, most_features) {}

    // With the `extents` of its panels, if they are known.
    Input& of(Panels x, int64_t features, const Extent* extents = nullptr) {
        floats = x, features_ = features, extents_ = extents;
        measured_ = has_adjacent_ = has_scattered_ = has_row_ = false;
        return *this;
    }

    bool is_row_for(const Matrix& matrix) const {
        return lone && !matrix.floats && (matrix.form == Form::dense || matrix.form == Form::singles);
    }

    void prepare_for(const Matrix& matrix) {
        if (matrix.floats) return;
        once(measured_, [&] { measure(); });
        if (is_row_for(matrix)) return once(has_row_, [&] { fill_row(); });
        with_constant<1, 2, 3, 4>(floats.count, [&](auto panels) {
            if (matrix.form == Form::dense || matrix.form == Form::squares) {
                once(has_adjacent_, [&] { fill_adjacent<panels>(); });
            } else {
                once(has_scattered_, [&] { fill_scattered<panels>(); });
            }
        });
    }

private:
    template <class Run>
    static void once(bool& done, Run run) {
        if (!done) run();
        done = true;
    }

    void measure() {
        for (int panel = 0; panel < floats.count; ++panel) {
            Extent extent = extents_ ? extents_[panel] : Extent{};
            if (!extents_) {
                for (int64_t i = 0; i < features_; ++i) extent.add(floats[panel][i]);
            }
            quantisers[panel] = Quantiser(extent);
        }
    }

    template <int N>
    void fill_adjacent() {
        for (int panel = 0; panel < N; ++panel) {
            const Quantiser quantise = quantisers[panel];
            const Vec *x = floats[panel], *const end = x + features_;
            for (Bytes* to = adjacent + panel; x < end; x += 4, to += N)
                *to = side_by_side({quantise(x[0]), quantise(x[1]), quantise(x[2]), quantise(x[3])});
        }
    }

    template <int N>
    void fill_scattered() {
        const Input self = *this;  // which the stores cannot reach
        for (int64_t i = 0; i < self.features_; ++i) {
            Bytes panels[kTile] = {};
            REGROW_UNROLL
            for (int panel = 0; panel < N; ++panel) panels[panel] = self.quantisers[panel](self.floats[panel][i]);
            if constexpr (N == 1 && kHasThinRows) {
                store_thin(self.scattered, i, panels[0]);
            } else {
                self.scattered[i] = narrow(panels);
            }
        }
    }

    void fill_row() {
        const Input self = *this;
        for (int64_t i = 0; i < self.features_; ++i) self.row.bytes[i] = self.quantisers[0](self.floats[0][i])[0];
        row.complete(features_);
    }

    int64_t features_;
    const Extent* extents_;
    bool measured_, has_adjacent_, has_scattered_, has_row_;
};

}  // namespace
}  // namespace regrow::inference

// A strip is the weights of four outputs. They are filled out with zeros in registers, a vector of inputs at a time.
#pragma once

#include "pack/bitmaps.h"

namespace regrow {
namespace {

// Where the next weights of a strip lie. Blocks of 4 outputs x B inputs form one run. If H is 1, each output has its
// own: single weights lie so already, and larger blocks are copied.
template <int H, int B, class T>
struct Runs {
    T* at[4 / H];

    REGROW_INLINE T* vector(int i) const { return H == 1 ? at[i / H] : at[0] + i * kWidth; }

    // Fetch as many lines as a step may take, `distance` bytes further on.
    template <bool ToWrite>
    REGROW_INLINE void prefetch(uintptr_t distance) const {
        for (int i = 0; i < 4; ++i)
            __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(vector(i)) + distance), ToWrite);
    }

    // Both take four whole vectors, however few weights the masks have.
    REGROW_INLINE void read(const unsigned* masks, Vec (&v)[4]) {
        for (int i = 0; i < 4; ++i) v[i] = load(vector(i));
        if constexpr (H > 1) by_output<B>(v);
        for (int i = 0; i < 4; ++i) v[i] = expand(v[i], masks[i / H]);
        advance(masks);
    }

    REGROW_INLINE void write(const unsigned* masks, Vec (&v)[4]) {
        for (int i = 0; i < 4; ++i) v[i] = compress(v[i], masks[i / H]);
        if constexpr (H > 1) interleave<4, B>(v);
        for (int i = 0; i < 4; ++i) store(vector(i), v[i]);
        advance(masks);
    }

private:
    REGROW_INLINE void advance(const unsigned* masks) {
        for (int run = 0; run < 4 / H; ++run) at[run] += H * int64_t(__builtin_popcount(masks[run]));
    }
};

// H and B are as in Runs. The pattern has bitmaps.
template <int H, int B>
class Strip {
public:
    static constexpr int kRuns = 4 / H;

    // The floats that `weights` and `gradients` each need.
    static int64_t room(const Pattern& pattern) { return 4 * (pattern.in_features + kWidth); }

    Strip(const Pattern& pattern, int64_t first_output)
        : pattern_(pattern), side_(pattern.block.outputs), row_(first_output / side_), inside_(first_output % side_) {}

    template <class T>
    Runs<H, B, const T> weights(const T* values, float* spare) const {
        const T* first = values + start(0);
        if (side_ > 4) {
            T* const copy = reinterpret_cast<T*>(spare);
            const int64_t length = offset(1);
            for_each_piece([=](int run, int64_t at, int64_t stored, auto count) {
                __builtin_memcpy(copy + run * length + at, values + stored, count * sizeof(T));
            });
            first = copy;
        } else if (start(kRuns) + H * kWidth > pattern_.nnz * H * B) {  // a vector would reach past the end of `values`
            first = static_cast<const T*>(__builtin_memcpy(spare, first, offset(kRuns) * sizeof(T)));
        }
        Runs<H, B, const T> runs;
        for (int run = 0; run < kRuns; ++run) runs.at[run] = first + offset(run);
        return runs;
    }

    // They are written to `spare`, far enough apart for whole vectors, and then stored.
    Runs<H, B, float> gradients(float* spare) const {
        Runs<H, B, float> runs;
        for (int run = 0; run < kRuns; ++run) runs.at[run] = spare + run * room(pattern_) / 4;
        return runs;
    }

    template <class T>
    void store_gradients(float* spare, T* grad_values) const {
        const Runs<H, B, float> runs = gradients(spare);
        if (side_ > 4) {
            return for_each_piece([=](int run, int64_t at, int64_t stored, auto count) {
                convert(runs.at[run] + at, count, grad_values + stored);
            });
        }
        for (int run = 0; run < kRuns; ++run)
            convert(runs.at[run], start(run + 1) - start(run), grad_values + start(run));
    }

    // Where in `values` lies the part to fetch during this strip. The strips of a larger block share out the next row.
    int64_t ahead() const { return side_ > 4 ? start(1) + inside_ * offset(1) : start(kRuns); }

    // Call `visit(masks)` for each vector of inputs in turn, with a mask for each run.
    template <class Visit>
    REGROW_INLINE void walk(Visit visit) const {
        const int64_t inputs = pattern_.in_features, across = ceil_div(inputs, kPanel), next = side_ == 1 ? across : 0;
        const Bitmap* bitmap = pattern_.bitmaps + row_ * across;
        for (int64_t first = 0; first < inputs; first += kPanel, ++bitmap) {
            const unsigned end = min(kPanel, inputs - first);
            REGROW_ROLLED
            for (unsigned column = 0; column < end; column += kWidth) {
                unsigned masks[kRuns];
                for (int run = 0; run < kRuns; ++run) masks[run] = mask_at(bitmap[run * next], column);
                visit(masks);
            }
        }
    }

private:
    // In `values`, of the row of blocks so far after this strip's first.
    int64_t start(int later) const {
        const int64_t row = side_ == 1 ? min(row_ + later, pattern_.out_features) : row_ + later;
        return int64_t(pattern_.row_starts[row]) * side_ * pattern_.block.inputs;
    }

    // The weights before a run.
    int64_t offset(int run) const { return side_ > 4 ? run * ((start(1) - start(0)) / side_) : start(run) - start(0); }

    // For larger blocks: `visit(run, at, stored, count)` for each row of each, with its places in the run and `values`.
    template <class Visit>
    REGROW_INLINE void for_each_piece(Visit visit) const {
        if constexpr (H == 1) {
            with_constant<8, 16, 32, 64>(side_, [&](auto side) {
                const int64_t end = start(1), inside = inside_;
                for (int64_t at = 0, block = start(0); block < end; at += side, block += side * side) {
                    for (int run = 0; run < 4; ++run) visit(run, at, block + (inside + run) * side, side);
                }
            });
        }
    }

    const Pattern& pattern_;
    const int64_t side_, row_, inside_;  // its blocks' outputs; its first row of blocks, and its first output in those
};

}  // namespace
}  // namespace regrow

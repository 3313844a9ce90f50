// Arithmetic on pairs of bfloat16. A lane holds two, and one instruction adds both their products to a float.
//
// A micro-panel of pairs has half the vectors for each feature, so a lane holds two rows. That suits SDDMM, which sums
// over rows. SpMM sums over features, and zips two of them in registers.
//
// AVX-512 builds use the instruction, which the caller must know to be there. Any other emulates it, for the tests.
#pragma once

#include "base/dtypes.h"

namespace regrow {
namespace {

#if defined(__AVX512F__) || !defined(__AVX2__)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;  // the portable build's emulation is enough
#endif

typedef uint16_t Shorts __attribute__((vector_size(4 * kWidth)));

// sum + a * b, or with `Paired` the sum and both products of each lane's pairs.
template <bool Paired>
REGROW_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
    if constexpr (!Paired) return sum + a * b;
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    // The instruction takes the upper halves first, and treats subnormal numbers as zeros.
    const auto flushed = [](Bits bits) { return Vec((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits); };
    sum = flushed(Bits(sum + flushed(Bits(a) & 0xffff0000) * flushed(Bits(b) & 0xffff0000)));
    sum = flushed(Bits(sum + flushed(Bits(a) << 16) * flushed(Bits(b) << 16)));
#endif
    return sum;
}

template <class Pick, int... I>
REGROW_INLINE Vec shuffle_halves(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return Vec(__builtin_shufflevector(Shorts(a), Shorts(b), Pick::at(I)...));
#else
    constexpr Shorts order{uint16_t(Pick::at(I))...};
    return Vec(__builtin_shuffle(Shorts(a), Shorts(b), order));
#endif
}

// As `shuffle`, on the 16-bit halves of the lanes.
template <class Pick>
REGROW_INLINE Vec shuffle_halves(Vec a, Vec b) {
    return shuffle_halves<Pick>(a, b, std::make_integer_sequence<int, 2 * kWidth>{});
}

// The upper halves of all the floats of `a`, then of `b`.
struct UpperHalves {
    static constexpr int at(int i) { return 2 * i + 1; }
};

// Take `a` and then `b` as runs of floats. The upper half of each float of an even run, beside that of the next run.
template <int Run>
struct UpperHalvesZipped {
    static constexpr int at(int i) { return 2 * (i / 2 / Run * 2 * Run + i / 2 % Run + i % 2 * Run) + 1; }
};

// The floats of `a` and then of `b`, rounded to bfloat16.
REGROW_INLINE Vec round_both(Vec a, Vec b) {
#ifdef __AVX512F__
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(a) : "v"(b));
    return a;
#else
    return shuffle_halves<UpperHalves>(BFloat16::round(a), BFloat16::round(b));
#endif
}

// The same, taking `Run` floats of each in turn.
template <int Run>
struct InTurns {
    static constexpr int at(int i) { return i / (2 * Run) * Run + i % Run + i / Run % 2 * kWidth; }
};

template <int Run>
REGROW_INLINE Vec round_in_turns(Vec a, Vec b) {
    const Vec both = round_both(a, b);
    return shuffle_halves<InTurns<Run>>(both, both);
}

// From two features in pairs of rows to pairs of features, for the rows of the first or second vector that
// `pair_rows` joined. Every instruction set does it in one instruction.
template <int Second>
struct ZipFeatures {
    static constexpr int at(int i) { return i / 8 * 8 + Second * 4 + i % 8 / 2 + i % 2 * 2 * kWidth; }
};

template <int Across>
REGROW_INLINE void zip_features(const Vec* first, const Vec* second, Vec (&zipped)[Across]) {
    REGROW_UNROLL
    for (int v = 0; v < Across; v += 2) {
        zipped[v] = shuffle_halves<ZipFeatures<0>>(first[v / 2], second[v / 2]);
        zipped[v + 1] = shuffle_halves<ZipFeatures<1>>(first[v / 2], second[v / 2]);
    }
}

// Turn an even number of a micro-panel's vectors into half as many of pairs, in place.
[[maybe_unused]] void pair_rows(Vec* packed, int64_t vectors) {
    for (int64_t i = 0; i < vectors / 2; ++i) packed[i] = round_in_turns<4>(packed[2 * i], packed[2 * i + 1]);
}

// Turn a tile's weights, which are exact in bfloat16, into pairs of neighbouring sources, in place. Sources lie
// `apart` weights from each other: 1, or the side of a block.
[[maybe_unused]] void pair_weights(float* weights, int64_t count, int apart) {
    if (apart == 1) {
        for (int64_t i = 0; i < count; i += 2 * kWidth) {
            const int64_t left = count - i;
            const Vec second = left > kWidth ? load_up_to(weights + i + kWidth, left - kWidth) : Vec{};
            store_up_to(weights + i / 2, shuffle_halves<UpperHalves>(load_up_to(weights + i, left), second), left / 2);
        }
    }
    with_constant<4, 8, 16>(apart, [&](auto side) {
        constexpr int kSide = side;
        for (int64_t i = 0; i < count / 2; i += kWidth) {
            const int64_t left = count - 2 * i;
            const float* const first = weights + i / kSide * 2 * kSide + i % kSide;
            const Vec second = left > kWidth ? load(first + max(kSide, kWidth)) : Vec{};
            const Vec pairs = shuffle_halves<UpperHalvesZipped<min(kSide, kWidth)>>(load(first), second);
            store_up_to(weights + i, pairs, left / 2);
        }
    });
}

}  // namespace
}  // namespace regrow

// Vectors as wide as this compilation allows, on the vector extensions of GCC and Clang.
//
// This header and those built on it are compiled once for each instruction set. All that they define has internal
// linkage and they call no inline function of the standard library, so the linker has nothing to merge across sets.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define REGROW_INLINE inline __attribute__((always_inline))
#define REGROW_INLINE_LAMBDA __attribute__((always_inline))
#define REGROW_UNROLL _Pragma("GCC unroll 32")
#define REGROW_ROLLED _Pragma("GCC unroll 1")

namespace regrow {
namespace {

#if defined(REGROW_WIDTH)  // to check the code for another width, on a processor that has no such vectors
constexpr int kWidth = REGROW_WIDTH, kRegisters = 32;
#elif defined(__AVX512F__)
constexpr int kWidth = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kWidth = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kWidth = 4, kRegisters = 32;
#else
constexpr int kWidth = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kWidth), may_alias));
typedef float Quad __attribute__((vector_size(16), may_alias));
typedef uint64_t Pair __attribute__((may_alias));
typedef uint64_t Pairs __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Bits __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint16_t Halves __attribute__((vector_size(2 * kWidth)));

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
    int64_t begin, end;

    int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal parts of `count` things.
constexpr Range share(int64_t count, int64_t parts, int64_t part) {
    return {count * part / parts, count * (part + 1) / parts};
}

REGROW_INLINE void zero(void* start, int64_t floats) { __builtin_memset(start, 0, floats * sizeof(float)); }

// N aligned floats, over and over.
template <int N>
REGROW_INLINE Vec repeat(const float* floats) {
#if defined(__AVX512F__)
    if constexpr (N == 8) return _mm512_maskz_broadcast_f32x8(0xffff, _mm256_load_ps(floats));
    if constexpr (N == 4) return _mm512_maskz_broadcast_f32x4(0xffff, _mm_load_ps(floats));
#elif defined(__AVX2__)
    if constexpr (N == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(floats));
#endif
    if constexpr (N == 1) return *floats - Vec{};
    if constexpr (N == 2) return Vec(*reinterpret_cast<const Pair*>(floats) + Pairs{});
    Vec v;
    for (int i = 0; i < kWidth; ++i) v[i] = floats[i % N];
    return v;
}

// Element i of the result is element `Pick::at(i)` of `a` and `b` in a row.
template <class Pick, int... I>
REGROW_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
    return __builtin_shuffle(a, b, Ints{std::integral_constant<int, Pick::at(I)>::value...});
#endif
}

template <class Pick>
REGROW_INLINE Vec shuffle(Vec a, Vec b) {
    return shuffle<Pick>(a, b, std::make_integer_sequence<int, kWidth>{});
}

// One float of each quad, across that quad.
template <int Lane>
struct Spread {
    static constexpr int at(int i) { return i / 4 * 4 + Lane; }
};

// The even or odd units of `a`, then those of `b`. A unit is a quad, or else it is one float and each quad is treated
// apart. Every instruction set does either in one instruction.
template <int Unit, int Odd>
struct Unzip {
    static constexpr int at(int i) {
        return Unit == 4 ? (i / 4 * 2 + Odd) * 4 + i % 4 : i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * kWidth;
    }
};

// Transpose N vectors, `Stride` apart, as a matrix of N x N units.
template <int Unit, int N, int Stride>
REGROW_INLINE void transpose_units(Vec* v) {
    REGROW_UNROLL
    for (int round = 0; round < N / 2; ++round) {  // N is 1, 2 or 4, so this is log2(N)
        Vec mixed[N];
        REGROW_UNROLL
        for (int i = 0; i < N / 2; ++i) {
            mixed[i] = shuffle<Unzip<Unit, 0>>(v[2 * i * Stride], v[(2 * i + 1) * Stride]);
            mixed[i + N / 2] = shuffle<Unzip<Unit, 1>>(v[2 * i * Stride], v[(2 * i + 1) * Stride]);
        }
        REGROW_UNROLL
        for (int i = 0; i < N; ++i) v[i * Stride] = mixed[i];
    }
}

// Within each 4 x 4 piece, and then the pieces among themselves.
REGROW_INLINE void transpose(Vec (&square)[kWidth]) {
    REGROW_UNROLL
    for (int i = 0; i < kWidth; i += 4) transpose_units<1, 4, 1>(square + i);
    REGROW_UNROLL
    for (int i = 0; i < 4; ++i) transpose_units<4, kWidth / 4, 4>(square + i);
}

// The first or second half of `a`, with that of `b` between its runs of `Unit` elements.
template <int Unit, int Second>
struct Zip {
    static constexpr int at(int i) {
        const int run = Second * kWidth / Unit + i / Unit;
        return run / 2 * Unit + i % Unit + run % 2 * kWidth;
    }
};

// Afterwards the vectors hold the first `Unit` elements of each, then the second of each, and so on.
template <int N, int Unit = 1>
REGROW_INLINE void interleave(Vec (&v)[N]) {
    REGROW_UNROLL
    for (int round = 0; round < __builtin_ctz(N); ++round) {
        Vec mixed[N];
        REGROW_UNROLL
        for (int i = 0; i < N / 2; ++i) {
            mixed[2 * i] = shuffle<Zip<Unit, 0>>(v[i], v[i + N / 2]);
            mixed[2 * i + 1] = shuffle<Zip<Unit, 1>>(v[i], v[i + N / 2]);
        }
        REGROW_UNROLL
        for (int i = 0; i < N; ++i) v[i] = mixed[i];
    }
}

// A step in summing the elements of many vectors at once. If `a` and `b` each hold partial sums of N vectors, the
// result holds those of all 2N. At kWidth vectors the sums are complete and in order.
template <int N>
REGROW_INLINE Vec fold(Vec a, Vec b) {
    constexpr int unit = N < 4 ? 1 : 4;
    return shuffle<Unzip<unit, 0>>(a, b) + shuffle<Unzip<unit, 1>>(a, b);
}

// Fold `Count` vectors, each already holding N, into one.
template <int Count, int N = 1>
REGROW_INLINE Vec fold_all(const Vec* v) {
    if constexpr (Count == 1) {
        return v[0];
    } else {
        return fold<N * Count / 2>(fold_all<Count / 2, N>(v), fold_all<Count / 2, N>(v + Count / 2));
    }
}

// Where folding N vectors leaves the sum of each run of N elements.
template <int N>
struct Folded {
    static constexpr int at(int i) {
        constexpr int runs = kWidth / N, in_quad = ceil_div(4, N);
        const int vector = i / runs, run = i % runs;
        return (vector / 4 * runs + run / in_quad) * 4 + vector % 4 * in_quad + run % in_quad;
    }
};

// The sum of each run of N elements in N vectors, in order.
template <int N>
REGROW_INLINE Vec sum_runs(const Vec* v) {
    const Vec sums = fold_all<N>(v);
    return shuffle<Folded<N>>(sums, sums);
}

// The four sums of a vector that holds four.
template <int N = 4>
REGROW_INLINE Quad finish_quad(Vec v) {
    if constexpr (N == kWidth) {
        return Quad{v[0], v[1], v[2], v[3]};
    } else if constexpr (2 * N == kWidth) {
        constexpr int kNext = 4 % kWidth;  // in bounds at any width
        return Quad{v[0], v[1], v[2], v[3]} + Quad{v[kNext], v[kNext + 1], v[kNext + 2], v[kNext + 3]};
    } else {
        return finish_quad<2 * N>(fold<N>(v, v));
    }
}

REGROW_INLINE float sum_of(Vec v) {
    const Vec twice = fold<1>(v, v);
    return finish_quad(fold<2>(twice, twice))[0];
}

// Keep a value in a register of its own. Left alone, compilers repeat a load for each use of a vector, and fold an
// index into each use of an address, which makes Intel cores split the instruction in two.
REGROW_INLINE Vec held(Vec v) {
#if defined(__x86_64__) && !defined(REGROW_WIDTH)
    asm("" : "+v"(v));
#endif
    return v;
}

// An address or an index. This also stops a compiler from loading indices as a vector, only to take it apart.
template <class T>
REGROW_INLINE T held(T scalar) {
    asm("" : "+r"(scalar));
    return scalar;
}

// A sum that threads share is taken within each of a few groups, and the groups are then added in order. Its bits do
// not depend on the threads as long as the groups do not.
constexpr int64_t kMaxGroups = 8;  // each has its own copy of the sums

// Add to the first of `groups` arrays, `size` apart, the others in order.
[[maybe_unused]] void add_groups(float* sums, int64_t groups, int64_t size, Range range) {
    for (int64_t group = 1; group < groups; ++group) {
        for (int64_t i = range.begin; i < range.end; ++i) sums[i] += sums[group * size + i];
    }
}

}  // namespace
}  // namespace regrow

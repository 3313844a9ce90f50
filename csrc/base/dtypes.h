// Loading and storing vectors of floats as float32, bfloat16 or float16.
#pragma once

#include <type_traits>

#include "base/simd.h"
#include "kernels.h"

namespace regrow {
namespace {

// Compilers take several instructions for each of these on x86, where one or two will do.
REGROW_INLINE Bits extend(Halves halves) {
#if defined(__AVX512F__)
    return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(__AVX2__)
    return Bits(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
    return __builtin_convertvector(halves, Bits);
#endif
}

REGROW_INLINE Halves shorten(Bits bits) {
#if defined(__AVX512F__)
    return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(bits)));
#elif defined(__AVX2__)
    return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1)));
#else
    return __builtin_convertvector(bits, Halves);
#endif
}

// Narrowing rounds to nearest even, and keeps infinities and NaNs.
struct BFloat16 {
    uint16_t bits;

    static REGROW_INLINE Vec widen(Halves halves) { return Vec(extend(halves) << 16); }

    // In the upper half of each lane.
    static REGROW_INLINE Vec round(Vec v) {
        const Bits bits = Bits(v);
        return Vec(v == v ? bits + 0x7fff + (bits >> 16 & 1) : Bits{} + 0x7fc00000);
    }

    static REGROW_INLINE Halves narrow(Vec v) { return shorten(Bits(round(v)) >> 16); }
};

struct Float16 {
    uint16_t bits;

#if defined(__AVX512F__)
    static REGROW_INLINE Vec widen(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves)); }
    static REGROW_INLINE Halves narrow(Vec v) {
        return Halves(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
    }
#elif defined(__AVX2__)
    static REGROW_INLINE Vec widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
    static REGROW_INLINE Halves narrow(Vec v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
    static constexpr uint32_t kRebias = (127 - 15) << 23;

    static REGROW_INLINE Vec widen(Halves halves) {
        const Bits half = extend(halves), size = half & 0x7fff, normal = (size << 13) + kRebias;
        const Bits subnormal = Bits(Vec(normal + (1 << 23)) - 0x1p-14f);
        const Bits wide = Ints(size) < 0x400 ? subnormal : Ints(size) < 0x7c00 ? normal : normal + kRebias;
        return Vec(wide | (half ^ size) << 16);
    }

    static REGROW_INLINE Halves narrow(Vec v) {
        const Bits size = Bits(v) & 0x7fffffff;
        const Bits normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
        const Bits subnormal = Bits(Vec(size) + 0.5f) & 0x7ff;  // the last place of 0.5 is that of a subnormal
        const Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
        const Bits half = Vec(size) < 0x1p-14f ? subnormal : Vec(size) < 0x1p16f ? normal : beyond;
        return shorten(half | (Bits(v) ^ size) >> 16);
    }
#endif
};

// `count` elements as floats, then zeros.
template <class T>
REGROW_INLINE Vec load(const T* from, int64_t count = kWidth) {
    if constexpr (sizeof(T) == sizeof(float)) {
        Vec v{};
        __builtin_memcpy(&v, from, count * sizeof(T));
        return v;
    } else {
        Halves halves{};
        __builtin_memcpy(&halves, from, count * sizeof(T));
        return T::widen(halves);
    }
}

template <class T>
REGROW_INLINE void store(T* to, Vec v, int64_t count = kWidth) {
    if constexpr (sizeof(T) == sizeof(float)) {
        __builtin_memcpy(to, &v, count * sizeof(T));
    } else {
        const Halves halves = T::narrow(v);
        __builtin_memcpy(to, &halves, count * sizeof(T));
    }
}

template <class T>
REGROW_INLINE Quad load_quad(const T* from) {
    Quad quad;
    if constexpr (sizeof(T) == sizeof(float)) {
        __builtin_memcpy(&quad, from, sizeof quad);
    } else {
        const Vec v = load(from, 4);
        quad = Quad{v[0], v[1], v[2], v[3]};
    }
    return quad;
}

// `load` and `store` for a `count` that is known only at run time, and is nearly always at least kWidth.
template <class T>
REGROW_INLINE Vec load_up_to(const T* from, int64_t count) {
    return count >= kWidth ? load(from) : load(from, count);
}

template <class T>
REGROW_INLINE void store_up_to(T* to, Vec v, int64_t count) {
    count >= kWidth ? store(to, v) : store(to, v, count);
}

template <class From, class To>
REGROW_INLINE void convert(const From* from, int64_t count, To* to) {
    if (count < kWidth) return store(to, load(from, count), count);
    for (int64_t i = 0; i < count - kWidth; i += kWidth) store(to + i, load(from + i));
    store(to + count - kWidth, load(from + count - kWidth));  // may overlap the one before
}

// Call `run` with a value of the type that stores this dtype.
template <class Run>
REGROW_INLINE void with_type(Dtype dtype, Run run) {
    if (dtype == Dtype::float32) run(float{});
    if (dtype == Dtype::bfloat16) run(BFloat16{});
    if (dtype == Dtype::float16) run(Float16{});
}

// Call `run` with a constant for `size`, which is one of `Sizes`.
template <int... Sizes, class Run>
REGROW_INLINE void with_constant(int64_t size, Run run) {
    ((size == Sizes ? run(std::integral_constant<int, Sizes>{}) : void()), ...);
}

[[maybe_unused]] bool all_finite(Dtype dtype, const void* array, int64_t count) {
    Ints found{};
    with_type(dtype, [&](auto type) {
        for (int64_t i = 0; i < count; i += kWidth) {
            const Vec v = load_up_to(static_cast<const decltype(type)*>(array) + i, count - i);
            found |= v - v != 0;
        }
    });
    for (int i = 1; i < kWidth; ++i) found[0] |= found[i];
    return !found[0];
}

}  // namespace
}  // namespace regrow

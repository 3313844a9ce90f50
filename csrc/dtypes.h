// Loading and storing vectors of floats as float32, bfloat16 or float16.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd.h"

namespace regrow {
namespace {

// Narrowing rounds to nearest even, and keeps infinities and NaNs.
struct BFloat16 {
    uint16_t bits;

    static REGROW_INLINE Vec widen(Bits half) { return Vec(half << 16); }

    static REGROW_INLINE Bits narrow(Vec v) {
        const Bits bits = Bits(v);
        return v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
    }
};

struct Float16 {
    uint16_t bits;

    static constexpr uint32_t kRebias = (127 - 15) << 23;

    static REGROW_INLINE Vec widen(Bits half) {
        const Bits size = half & 0x7fff, normal = (size << 13) + kRebias;
        const Bits subnormal = Bits(Vec(normal + (1 << 23)) - 0x1p-14f);
        return Vec((Ints(size) < 0x400    ? subnormal
                    : Ints(size) < 0x7c00 ? normal
                                          : normal + kRebias) |
                   (half ^ size) << 16);
    }

    static REGROW_INLINE Bits narrow(Vec v) {
        const Bits size = Bits(v) & 0x7fffffff;
        const Bits normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
        const Bits subnormal = Bits(Vec(size) + 0.5f) & 0x7ff;  // the last place of 0.5 is that of a subnormal
        const Bits beyond = v == v ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
        return (Vec(size) < 0x1p-14f ? subnormal : Vec(size) < 0x1p16f ? normal : beyond) | (Bits(v) ^ size) >> 16;
    }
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
        return T::widen(__builtin_convertvector(halves, Bits));
    }
}

template <class T>
REGROW_INLINE void store(T* to, Vec v, int64_t count = kWidth) {
    if constexpr (sizeof(T) == sizeof(float)) {
        __builtin_memcpy(to, &v, count * sizeof(T));
    } else {
        const Halves halves = __builtin_convertvector(T::narrow(v), Halves);
        __builtin_memcpy(to, &halves, count * sizeof(T));
    }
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
void convert(const From* from, int64_t count, To* to) {
    for (int64_t i = 0; i < count; i += kWidth) store_up_to(to + i, load_up_to(from + i, count - i), count - i);
}

// Call `run` with a value of the type that stores this dtype.
template <class Run>
REGROW_INLINE void with_type(Dtype dtype, Run run) {
    if (dtype == Dtype::float32) run(float{});
    if (dtype == Dtype::bfloat16) run(BFloat16{});
    if (dtype == Dtype::float16) run(Float16{});
}

// Call `run` with a constant for this block size.
template <class Run>
REGROW_INLINE void with_block(int block, Run run) {
    if (block == 1) run(std::integral_constant<int, 1>{});
    if (block == 4) run(std::integral_constant<int, 4>{});
    if (block == 8) run(std::integral_constant<int, 8>{});
    if (block == 16) run(std::integral_constant<int, 16>{});
}

}  // namespace
}  // namespace regrow

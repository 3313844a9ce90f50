// Vectors of bytes, four in each lane: the part of the int8 kernels that differs between instruction sets.
#pragma once

#include "base/dtypes.h"

namespace regrow::inference {
namespace {

typedef uint32_t Bytes __attribute__((vector_size(4 * kWidth), may_alias));

REGROW_INLINE Bytes load_bytes(const void* from, int64_t count = sizeof(Bytes)) {
    Bytes bytes{};
    __builtin_memcpy(&bytes, from, count);
    return bytes;
}

// Four bytes in every lane.
REGROW_INLINE Bytes repeat_bytes(const void* from) {
    uint32_t four;
    __builtin_memcpy(&four, from, sizeof four);
    return Bytes{} + four;
}

// Add to each lane the products of its four unsigned `inputs` and signed `weights`. A weight has 7 bits, so two
// products fit in 16, and every instruction set gives the exact sum.
REGROW_INLINE Ints dot(Ints sums, Bytes inputs, Bytes weights) {
#if defined(__AVX512VNNI__)
    // With the intrinsic, GCC copies each sum from register to register in every turn of a loop.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
#elif defined(__AVX2__)
    return sums +
           Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(inputs), __m256i(weights)), _mm256_set1_epi16(1)));
#else
    typedef uint16_t Words __attribute__((vector_size(4 * kWidth)));
    typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));
    const Shorts even = Shorts(Words(inputs) & 0xff) * (Shorts(Words(weights) << 8) >> 8);
    const Bits pairs = Bits(even + Shorts(Words(inputs) >> 8) * (Shorts(weights) >> 8));
    return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
#endif
}

// Four numbers below 256 in each lane, as its bytes.
REGROW_INLINE Bytes side_by_side(const Bytes (&four)[4]) {
    return four[0] | four[1] << 8 | four[2] << 16 | four[3] << 24;
}

// `narrow` makes one vector of a feature's bytes in four panels. From those of four features, `gather` makes for each
// panel a vector that has the features side by side.
#if defined(__AVX2__)
#if defined(__AVX512F__)
#define REGROW_PAIRWISE(name, a, b) Bytes(_mm512_##name(__m512i(a), __m512i(b)))
#else
#define REGROW_PAIRWISE(name, a, b) Bytes(_mm256_##name(__m256i(a), __m256i(b)))
#endif

REGROW_INLINE Bytes narrow(const Bytes (&panels)[4]) {
    return REGROW_PAIRWISE(packus_epi16, REGROW_PAIRWISE(packs_epi32, panels[0], panels[1]),
                           REGROW_PAIRWISE(packs_epi32, panels[2], panels[3]));
}

REGROW_INLINE Bytes gather(const Bytes (&f)[4], int panel) {
    const Bytes a = panel < 2 ? REGROW_PAIRWISE(unpacklo_epi8, f[0], f[1]) : REGROW_PAIRWISE(unpackhi_epi8, f[0], f[1]);
    const Bytes b = panel < 2 ? REGROW_PAIRWISE(unpacklo_epi8, f[2], f[3]) : REGROW_PAIRWISE(unpackhi_epi8, f[2], f[3]);
    return panel % 2 ? REGROW_PAIRWISE(unpackhi_epi16, a, b) : REGROW_PAIRWISE(unpacklo_epi16, a, b);
}
#else
REGROW_INLINE Bytes narrow(const Bytes (&panels)[4]) { return side_by_side(panels); }

REGROW_INLINE Bytes gather(const Bytes (&f)[4], int panel) {
    const int odd = panel % 2 * 8, high = panel / 2 * 16;
    const Bytes a = (f[0] >> odd & 0xff00ff) | (f[1] >> odd & 0xff00ff) << 8;
    const Bytes b = (f[2] >> odd & 0xff00ff) | (f[3] >> odd & 0xff00ff) << 8;
    return (a >> high & 0xffff) | b >> high << 16;
}
#endif

// The same for a tile of one panel, in a quarter of the memory, so that even a wide layer's input stays in the
// first-level cache. Only AVX-512 can place the bytes with as few instructions.
#if defined(__AVX512F__)
constexpr bool kHasThinRows = true;

REGROW_INLINE void store_thin(Bytes* rows, int64_t feature, Bytes panel) {
    _mm_store_si128(reinterpret_cast<__m128i*>(rows) + feature, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(panel)));
}

REGROW_INLINE Bytes gather_thin(const Bytes* rows, const uint16_t* features) {
    const Bytes lanes = Bytes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101;
    __m512i gathered = _mm512_setzero_si512();
    REGROW_UNROLL
    for (int i = 0; i < 4; ++i) {
        const __m128i row = _mm_load_si128(reinterpret_cast<const __m128i*>(rows) + features[i]);
        gathered = _mm512_mask_shuffle_epi8(gathered, 0x1111111111111111ull << i,
                                            _mm512_maskz_broadcast_i32x4(0xffff, row), __m512i(lanes));
    }
    return Bytes(gathered);
}
#else
constexpr bool kHasThinRows = false;

REGROW_INLINE void store_thin(Bytes*, int64_t, Bytes) {}
REGROW_INLINE Bytes gather_thin(const Bytes*, const uint16_t*) { return Bytes{}; }
#endif

// A lone token's inputs are a table, in which two registers' worth can be looked up at once. `dot_slots` adds to each
// lane the products of its two slots.
#if defined(__AVX512VNNI__)
constexpr int kWindow = 64;
using Entry = uint16_t;  // the byte is the high one, where it meets a slot's weight

REGROW_INLINE Ints dot_slots(Ints sums, const Entry* window, const uint16_t* slots) {
    const Bytes both = load_bytes(slots), low = load_bytes(window), high = load_bytes(window + kWindow / 2);
    return dot(sums, Bytes(_mm512_permutex2var_epi16(__m512i(low), __m512i(both), __m512i(high))), both);
}
#elif defined(__AVX2__)
constexpr int kWindow = 32;
using Entry = uint8_t;

REGROW_INLINE Ints dot_slots(Ints sums, const Entry* window, const uint16_t* slots) {
    const __m256i both = __m256i(load_bytes(slots));
    const auto half = [&](int i) REGROW_INLINE_LAMBDA {
        const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(window) + i);
        return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), both);
    };
    const __m256i inputs = _mm256_blendv_epi8(half(0), half(1), _mm256_slli_epi16(both, 3));
    return dot(sums, Bytes(inputs), Bytes(_mm256_srli_epi16(both, 8)));
}
#else
constexpr int kWindow = 256;
using Entry = uint8_t;

REGROW_INLINE Ints dot_slots(Ints sums, const Entry* window, const uint16_t* slots) {
    REGROW_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) sums[i / 2] += window[slots[i] & 0xff] * int8_t(slots[i] >> 8);
    return sums;
}
#endif

}  // namespace
}  // namespace regrow::inference

// The exponential and the activation functions, on vectors.
#pragma once

#include <type_traits>

#include "base/simd.h"
#include "kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace regrow {
namespace {

// Adding this rounds a float to a whole number, which the low bits then hold.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2E = 1.442695041f;

REGROW_INLINE Vec all(float value) { return value - Vec{}; }

// Inference is built without contraction, so that only what asks for it rounds differently between variants.
REGROW_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// NaN if `a` is.
REGROW_INLINE Vec at_least(Vec a, Vec least) {
#if defined(__AVX512F__)
    return _mm512_maskz_max_ps(0xffff, least, a);
#elif defined(__AVX2__)
    return _mm256_max_ps(least, a);
#else
    return a < least ? least : a;
#endif
}

template <int N>
REGROW_INLINE Vec polynomial(Vec x, const float (&falling)[N]) {
    Vec sum = all(falling[0]);
    REGROW_UNROLL
    for (int i = 1; i < N; ++i) sum = fma(sum, x, all(falling[i]));
    return sum;
}

// Within 2e-7, for x up to 126. It never gives less than 2^-80, since subnormal numbers are slow.
REGROW_INLINE Vec exp2(Vec x) {
    x = at_least(x, all(-80));
    const Vec whole = x + kRounder, rest = x - (whole - kRounder);
    const Vec power = polynomial(rest, {0.001326455f, 0.009671501f, 0.055507341f, 0.240222423f, 0.693146978f, 1.f});
    return power * Vec((Bits(whole) << 23) + 0x3f800000);
}

// x / (1 + 2^power)
REGROW_INLINE Vec damped(Vec x, Vec power) { return x / (1 + exp2(power > 60 ? all(60) : power)); }

// The normal distribution's share below a negative x, from a polynomial fitted to its log2. GELU comes within 6e-7.
REGROW_INLINE Vec normal_tail(Vec x) {
    return exp2(polynomial(x, {4.916164e-4f, 7.223907e-3f, 5.220949e-2f, -0.45953178f, 1.1510227f, -1.f}));
}

REGROW_INLINE Vec minus_abs(Vec x) { return Vec(Bits(x) | 0x80000000); }

// The tanh form of GELU is x times the logistic function of kLinear x + kCubic x^3.
constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;

template <Activation Kind>
REGROW_INLINE Vec activated(Vec x) {
    if constexpr (Kind == Activation::relu) return at_least(x, Vec{});
    if constexpr (Kind == Activation::silu) return damped(x, x * -kLog2E);
    if constexpr (Kind == Activation::gelu_tanh)
        return damped(x, x * polynomial(x * x, {-kCubic * kLog2E, -kLinear * kLog2E}));
    if constexpr (Kind == Activation::gelu) return fma(minus_abs(x), normal_tail(minus_abs(x)), at_least(x, Vec{}));
    return x;
}

// The gradient of an activation's input `x`, from that of its output.
template <Activation Kind>
REGROW_INLINE Vec activated_backward(Vec grad, Vec x) {
    if constexpr (Kind == Activation::relu) return x <= 0 ? Vec{} : grad;
    if constexpr (Kind == Activation::silu || Kind == Activation::gelu_tanh) {
        const bool cubic = Kind == Activation::gelu_tanh;
        const Vec gate = damped(all(1), x * -kLog2E * (cubic ? kLinear + kCubic * x * x : all(1)));
        return grad * gate * (1 + (1 - gate) * x * (cubic ? kLinear + 3 * kCubic * x * x : all(1)));
    }
    if constexpr (Kind == Activation::gelu) {
        const Vec density = exp2(fma(x * x, all(-0.5f * kLog2E), all(-1.325748065f)));  // log2 of sqrt(2 pi)
        const Vec below = fma(minus_abs(x), density, normal_tail(minus_abs(x)));
        return grad * (x > 0 ? 1 - below : below);
    }
    return grad;
}

// Call `run` with a constant for the activation.
template <class Run>
REGROW_INLINE void with_activation(Activation kind, Run run) {
    using A = Activation;
    if (kind == A::none) run(std::integral_constant<A, A::none>{});
    if (kind == A::relu) run(std::integral_constant<A, A::relu>{});
    if (kind == A::gelu) run(std::integral_constant<A, A::gelu>{});
    if (kind == A::gelu_tanh) run(std::integral_constant<A, A::gelu_tanh>{});
    if (kind == A::silu) run(std::integral_constant<A, A::silu>{});
}

}  // namespace
}  // namespace regrow

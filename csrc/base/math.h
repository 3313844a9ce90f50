// The exponential and the activation functions, on vectors.
#pragma once

#include <type_traits>

#include "base/dtypes.h"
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

// The functions below are long chains of dependent instructions. They take a Vec, or else a Batch, whose vectors take
// each step together, so that the processor has several chains under way.
constexpr int kBatchVectors = 4;

struct __attribute__((may_alias)) Batch {
    Vec parts[kBatchVectors];
};

template <class T>
REGROW_INLINE Batch load_batch(const T* from) {
    Batch batch;
    REGROW_UNROLL
    for (int i = 0; i < kBatchVectors; ++i) batch.parts[i] = load(from + i * kWidth);
    return batch;
}

template <class T>
REGROW_INLINE void store_batch(T* to, const Batch& batch) {
    REGROW_UNROLL
    for (int i = 0; i < kBatchVectors; ++i) store(to + i * kWidth, batch.parts[i]);
}

// `step` of the vectors, or of each part of the Batches.
template <class Step, class V, class... More>
REGROW_INLINE V each(Step step, const V& first, const More&... more) {
    if constexpr (std::is_same_v<V, Batch>) {
        Batch result;
        REGROW_UNROLL
        for (int i = 0; i < kBatchVectors; ++i) result.parts[i] = held(step(first.parts[i], more.parts[i]...));
        return result;
    } else {
        return step(first, more...);
    }
}

#define REGROW_STEP(parameters, result) [&] parameters REGROW_INLINE_LAMBDA -> Vec { return result; }

template <class V, int N>
REGROW_INLINE V polynomial(V x, const float (&falling)[N]) {
    V sum = each(REGROW_STEP((Vec x), fma(all(falling[0]), x, all(falling[1]))), x);
    REGROW_UNROLL
    for (int i = 2; i < N; ++i) sum = each(REGROW_STEP((Vec sum, Vec x), fma(sum, x, all(falling[i]))), sum, x);
    return sum;
}

// Within 2e-7, for x up to 126. It never gives less than 2^-80, since subnormal numbers are slow.
template <class V>
REGROW_INLINE V exp2(V x) {
    x = each(REGROW_STEP((Vec x), at_least(x, all(-80))), x);
    const V whole = each(REGROW_STEP((Vec x), x + kRounder), x);
    const V rest = each(REGROW_STEP((Vec x, Vec whole), x - (whole - kRounder)), x, whole);
    const V power = polynomial(rest, {0.001326455f, 0.009671501f, 0.055507341f, 0.240222423f, 0.693146978f, 1.f});
    return each(REGROW_STEP((Vec power, Vec whole), power * Vec((Bits(whole) << 23) + 0x3f800000)), power, whole);
}

REGROW_INLINE Vec minus_abs(Vec x) { return Vec(Bits(x) | 0x80000000); }

// The normal distribution's share below -|x|, from a polynomial fitted to its log2. GELU comes within 6e-7.
template <class V>
REGROW_INLINE V normal_tail(V x) {
    return exp2(polynomial(each(REGROW_STEP((Vec x), minus_abs(x)), x),
                           {4.916164e-4f, 7.223907e-3f, 5.220949e-2f, -0.45953178f, 1.1510227f, -1.f}));
}

// The tanh form of GELU is x times the logistic function of kLinear x + kCubic x^3. SiLU has that of x.
constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;

// One over that logistic function.
template <Activation Kind, class V>
REGROW_INLINE V damping(V x) {
    const auto power = [](Vec x) REGROW_INLINE_LAMBDA {
        const Vec rate =
            Kind == Activation::silu ? all(-kLog2E) : polynomial(x * x, {-kCubic * kLog2E, -kLinear * kLog2E});
        return x * rate > 60 ? all(60) : x * rate;
    };
    return each(REGROW_STEP((Vec rest), 1 + rest), exp2(each(power, x)));
}

template <Activation Kind, class V>
REGROW_INLINE V activated(V x) {
    if constexpr (Kind == Activation::relu) return each(REGROW_STEP((Vec x), at_least(x, Vec{})), x);
    if constexpr (Kind == Activation::silu || Kind == Activation::gelu_tanh)
        return each(REGROW_STEP((Vec x, Vec divisor), x / divisor), x, damping<Kind>(x));
    if constexpr (Kind == Activation::gelu)
        return each(REGROW_STEP((Vec x, Vec tail), fma(minus_abs(x), tail, at_least(x, Vec{}))), x, normal_tail(x));
    return x;
}

// The gradient of an activation's input `x`, from that of its output.
template <Activation Kind, class V>
REGROW_INLINE V activated_backward(V grad, V x) {
    if constexpr (Kind == Activation::relu) return each(REGROW_STEP((Vec grad, Vec x), x <= 0 ? Vec{} : grad), grad, x);
    if constexpr (Kind == Activation::silu || Kind == Activation::gelu_tanh) {
        const auto finish = [](Vec grad, Vec x, Vec divisor) REGROW_INLINE_LAMBDA {
            const Vec gate = 1 / divisor, rate = Kind == Activation::silu ? all(1) : kLinear + 3 * kCubic * x * x;
            return grad * gate * (1 + (1 - gate) * x * rate);
        };
        return each(finish, grad, x, damping<Kind>(x));
    }
    if constexpr (Kind == Activation::gelu) {
        constexpr float kScale = -1.325748065f;  // log2 of one over sqrt(2 pi)
        const V density = exp2(each(REGROW_STEP((Vec x), fma(x * x, all(-0.5f * kLog2E), all(kScale))), x));
        const auto finish = [](Vec grad, Vec x, Vec density, Vec tail) REGROW_INLINE_LAMBDA {
            const Vec below = fma(minus_abs(x), density, tail);
            return grad * (x > 0 ? 1 - below : below);
        };
        return each(finish, grad, x, density, normal_tail(x));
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

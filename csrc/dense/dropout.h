// Dropout from a hash of each element's place, so that no mask is stored.
#pragma once

#include "base/math.h"
#include "dense/kernels.h"

namespace regrow::dense {
namespace {

REGROW_INLINE Bits lane_numbers() {
    Bits numbers;
    for (int i = 0; i < kWidth; ++i) numbers[i] = i;
    return numbers;
}

class Dropper {
public:
    explicit Dropper(Dropout dropout)
        : seed_(dropout.seed),
          least_kept_(int64_t(dropout.share * 0x1p32) + INT32_MIN),
          gain_(1 / (1 - dropout.share)) {}

    bool drops() const { return least_kept_ != INT32_MIN; }
    float gain() const { return gain_; }

    // A row's place in the sequence of hashes, by the finaliser of SplitMix64.
    uint32_t start_of(uint64_t row) const {
        uint64_t z = seed_ + row * 0x9e3779b97f4a7c15;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
        return (z ^ z >> 27) * 0x94d049bb133111eb >> 32;
    }

    // 0 or the gain, for the elements at these starts plus their columns. The constants are Wellons's lowbias32.
    REGROW_INLINE Vec factors(Bits places) const {
        Bits z = (places ^ places >> 16) * 0x7feb352d;
        z = (z ^ z >> 15) * 0x846ca68b;
        return Ints(z) < least_kept_ ? Vec{} : all(gain_);
    }

private:
    uint64_t seed_;
    int32_t least_kept_;
    float gain_;
};

}  // namespace
}  // namespace regrow::dense

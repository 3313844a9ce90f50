// Fetching the rows that will be packed or written next while the kernels multiply, a few cache lines at a time. The
// processor would wait for them otherwise, since a micro-panel's rows lie too far apart for it to foresee.
#pragma once

#include "base/simd.h"

namespace regrow {
namespace {

// So many stretches of memory, `stride` bytes apart.
struct Region {
    const char* start;
    int64_t bytes, stride, count;
};

// Goes through a list of Regions, which it uses up. An empty one ends the list. A fetch holds a buffer that the
// kernels' own loads need, so they are spread over all the steps that are expected.
class Prefetcher {
public:
    Prefetcher(Region* regions, int64_t steps) : region_(regions) {
        int64_t bytes = 0;
        for (; regions->count; ++regions) bytes += regions->bytes * regions->count;
        step_ = min(kCacheLine, bytes / max(1, steps - steps / 16) + 1);  // to finish early: `steps` is a guess
    }

    template <int Steps>
    REGROW_INLINE void fetch() {
        if (__builtin_expect(at_ >= end_, 0)) {
            if (!region_->count) return;
            at_ = region_->start;
            end_ = at_ + region_->bytes;
            region_->start += region_->stride;
            region_ += --region_->count == 0;
        }
        REGROW_UNROLL
        for (int i = 0; i < Steps; ++i, at_ += step_) __builtin_prefetch(at_, 0, 2);
    }

private:
    static constexpr int64_t kCacheLine = 64;

    const char *at_ = nullptr, *end_ = nullptr;
    Region* region_;
    int64_t step_;  // bytes
};

}  // namespace
}  // namespace regrow

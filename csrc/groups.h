// A sum that threads share is taken within each of a few groups, and the groups are then added in order. Its bits do
// not depend on the threads as long as the groups do not.
#pragma once

#include "simd.h"

namespace regrow {
namespace {

constexpr int64_t kMaxGroups = 8;  // each has its own copy of the sums

// Add to the first of `groups` arrays, `size` apart, the others in order.
void add_groups(float* sums, int64_t groups, int64_t size, Range range) {
    for (int64_t group = 1; group < groups; ++group) {
        for (int64_t i = range.begin; i < range.end; ++i) sums[i] += sums[group * size + i];
    }
}

}  // namespace
}  // namespace regrow

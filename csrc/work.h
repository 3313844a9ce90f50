// What a kernel is given: one cell of an Index and one tile, whose features are V vectors each. For each weight:
//
//     sums[target] += weight * panel[source]
//     dots[weight] += partners[target] . panel[source]
#pragma once

#include "kernels.h"
#include "lookahead.h"

namespace regrow {
namespace {

// Each array starts at the cell's first slot, source or target.
struct Work {
    const Segment *begin, *end;
    const uint16_t* offsets;
    const Vec* panel;
    const float* weights;
    Vec* sums;
    bool fresh;  // the sums are set, not added to
    const Vec* partners;
    float* dots;
    int64_t rows;
    Lookahead* lookahead;
};

// A strip has some vectors of each of some features.
template <int V, int Height, int Across>
REGROW_INLINE void put_sums(const Vec (&strip)[Height][Across], bool fresh, Vec* to) {
    to = held(to);
    if (fresh) {
        REGROW_UNROLL
        for (int i = 0; i < Height * Across; ++i) to[i / Across * V + i % Across] = strip[i / Across][i % Across];
    } else {
        REGROW_UNROLL
        for (int i = 0; i < Height * Across; ++i) to[i / Across * V + i % Across] += strip[i / Across][i % Across];
    }
}

}  // namespace
}  // namespace regrow

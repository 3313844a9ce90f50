// The kernel for a cell.
#pragma once

#include "blocks.h"
#include "singles.h"
#include "tile.h"

namespace regrow {
namespace {

using Kernel = void (*)(Work);

template <int B, int V>
Kernel kernel_for(bool sums, bool dots, bool transposed) {
    if constexpr (B == 1) {
        return !dots   ? single_weights<V, true, false>
               : !sums ? single_weights<V, false, true>
                       : single_weights<V, true, true>;
    } else {
        if (dots) return sums ? blocks<B, V, true, true> : blocks<B, V, false, true>;
        return transposed ? blocks<B, V, true, false> : blocks<B, V, true, false, false>;
    }
}

Kernel kernel_for(const Index& index, Tile tile, bool sums, bool dots) {
    Kernel kernel = nullptr;
    with_constant<1, 4, 8, 16>(index.piece, [&](auto piece) {
        with_constant<1, 2, kVectors>(tile.vectors, [&](auto vectors) {
            kernel = kernel_for<decltype(piece)::value, decltype(vectors)::value>(sums, dots, index.transposed);
        });
    });
    return kernel;
}

}  // namespace
}  // namespace regrow

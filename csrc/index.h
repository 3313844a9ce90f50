// Checking a pattern, and sorting it into the order that the kernels walk.
#pragma once

#include <vector>

#include "kernels.h"

namespace regrow {

// A pattern is never filled out with zeros below this density, nor in a matrix of more entries than this.
constexpr double kLeastFilled = 0.12;
constexpr int64_t kMostFilledEntries = 1 << 24;

// The share of a filled Index that would be weights. It is padded to whole panels on both sides.
double filled_density(const Pattern& pattern);

// A Pattern and the arrays that it points to.
class OwnedPattern {
public:
    // From flat indices of blocks, int32 or int64. Throws std::invalid_argument if a kernel could not safely follow
    // them.
    template <class Position>
    OwnedPattern(const Position* positions, int64_t count, int64_t out_features, int64_t in_features, Shape block);
    OwnedPattern(OwnedPattern&&) = default;

    const Pattern& view() const { return pattern_; }

private:
    void add_bitmaps();

    Pattern pattern_;
    std::vector<int32_t> row_starts_, columns_;
    std::vector<Bitmap> bitmaps_;
};

// An Index and the arrays that it points to.
class OwnedIndex {
public:
    OwnedIndex(const Pattern& pattern, bool transposed, bool filled, const Variant& variant);
    OwnedIndex(const OwnedIndex&) = delete;

    const Index& view() const { return index_; }

private:
    struct Entry {
        int32_t origin;
        uint16_t offset, target;
    };

    void add_tile(const Entry* begin, const Entry* end, int64_t covered);

    Index index_;
    std::vector<Tile> tiles_;
    std::vector<Segment> segments_;
    std::vector<uint16_t> offsets_;
    std::vector<int32_t> origins_;
};

}  // namespace regrow

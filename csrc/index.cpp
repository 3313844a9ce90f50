#include "index.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

namespace regrow {
namespace {

constexpr int kBand = 128;          // features: the least work that a thread can be given
constexpr int kMaxPanel = 1 << 15;  // features: offsets have 16 bits
constexpr int kPayingSegment = 16;  // weights

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `visit(n, target, source)`, both in features, for each block in turn.
template <class Visit>
void for_each_block(const Pattern& pattern, bool transposed, Visit visit) {
    for (int64_t row = 0; row * pattern.block < pattern.out_features; ++row) {
        for (int32_t n = pattern.row_starts[row]; n < pattern.row_starts[row + 1]; ++n) {
            const uint32_t output = row * pattern.block, input = pattern.columns[n] * pattern.block;
            visit(n, transposed ? input : output, transposed ? output : input);
        }
    }
}

// A single weight reads its source for one multiplication, so much of its panel should stay in the first-level cache.
// Blocks reuse what they read, and the second level will do. But each panel costs a trip to the sums of every target,
// so it widens until a segment has enough weights to pay for that.
int panel_features(const Pattern& pattern, int64_t sources, int feature_bytes) {
    const int cached = (pattern.block == 1 ? 64 << 10 : 256 << 10) / feature_bytes;
    const double density =
        (pattern.count + 1.0) * pattern.block * pattern.block / pattern.out_features / pattern.in_features;
    const int64_t widest = std::clamp<double>(kPayingSegment / density, cached, kMaxPanel);
    return ceil_div(ceil_div(sources, ceil_div(sources, widest)), kMaxBlock) * kMaxBlock;  // panels of about one size
}

}  // namespace

template <class Position>
OwnedPattern::OwnedPattern(const Position* positions, int64_t count, int64_t out_features, int64_t in_features,
                           int block) {
    if (block != 1 && block != 4 && block != 8 && block != 16)
        throw std::invalid_argument("block must be 1, 4, 8 or 16");
    if (std::min(out_features, in_features) < 1 || std::max({out_features, in_features, count}) > INT32_MAX) {
        throw std::invalid_argument("a layer needs 1 to 2^31 - 1 features on each side, and fewer than 2^31 blocks");
    }
    const int64_t height = ceil_div(out_features, block), width = ceil_div(in_features, block);
    row_starts_.assign(height + 1, count);
    columns_.resize(count);
    for (int64_t n = 0, rows = 0, last = -1; n < count; ++n) {
        const int64_t position = positions[n];
        if (position <= last || position >= height * width) {
            throw std::invalid_argument("positions must be sorted, distinct and inside the matrix");
        }
        while (rows * width <= position) row_starts_[rows++] = n;
        columns_[n] = position - (rows - 1) * width;
        last = position;
    }
    pattern_ = {out_features, in_features, block, count, row_starts_.data(), columns_.data()};
}

template OwnedPattern::OwnedPattern(const int32_t*, int64_t, int64_t, int64_t, int);
template OwnedPattern::OwnedPattern(const int64_t*, int64_t, int64_t, int64_t, int);

OwnedIndex::OwnedIndex(const Pattern& pattern, bool transposed, const Variant& variant) {
    Index& index = index_;
    index.targets = transposed ? pattern.in_features : pattern.out_features;
    index.sources = transposed ? pattern.out_features : pattern.in_features;
    index.block = pattern.block;
    index.transposed = transposed;
    index.band = kBand;
    index.panel = panel_features(pattern, index.sources, variant.feature_bytes);
    index.bands = ceil_div(index.targets, index.band);
    index.panels = ceil_div(index.sources, index.panel);

    // A counting sort by cell. It is stable, so the sources of each target stay in rising order.
    const uint32_t panel = index.panel;
    const auto cell_of = [&](uint32_t target, uint32_t source) {
        return target / kBand * index.panels + source / panel;
    };
    std::vector<int32_t> ends(index.bands * index.panels);
    for_each_block(pattern, transposed,
                   [&](int32_t, uint32_t target, uint32_t source) { ++ends[cell_of(target, source)]; });
    int32_t total = 0;
    for (int32_t& end : ends) total += std::exchange(end, total);
    std::vector<Entry> entries(pattern.count);
    for_each_block(pattern, transposed, [&](int32_t n, uint32_t target, uint32_t source) {
        entries[ends[cell_of(target, source)]++] = {n, uint16_t(source % panel), uint16_t(target % kBand)};
    });

    offsets_.reserve(pattern.count + pattern.count / 8);
    origins_.reserve(offsets_.capacity());
    cells_.push_back({0, 0});
    int32_t begin = 0;
    for (const int32_t end : ends) {
        add_cell(entries.data() + begin, entries.data() + end);
        begin = end;
        cells_.push_back({int64_t(segments_.size()), int64_t(offsets_.size())});
    }
    index.cells = cells_.data();
    index.segments = segments_.data();
    index.offsets = offsets_.data();
    index.origins = origins_.data();
}

void OwnedIndex::add_cell(const Entry* begin, const Entry* end) {
    const int step = index_.block == 1 ? kStep : 1;
    std::array<int, kBand> lengths{};
    for (const Entry* entry = begin; entry != end; ++entry) ++lengths[entry->target];
    const int64_t first = segments_.size();
    for (uint16_t target = 0; target < kBand; ++target) {
        if (lengths[target]) segments_.push_back({target, uint16_t(ceil_div(lengths[target], step) * step)});
    }
    // In order of length, the processor predicts where most segments end.
    std::sort(segments_.begin() + first, segments_.end(), [](Segment a, Segment b) { return a.slots > b.slots; });

    std::array<int64_t, kBand> next_slot;
    int64_t slots = offsets_.size();
    for (size_t s = first; s < segments_.size(); slots += segments_[s++].slots) next_slot[segments_[s].target] = slots;
    offsets_.resize(slots, index_.panel);
    origins_.resize(slots, -1);
    for (const Entry* entry = begin; entry != end; ++entry) {
        const int64_t slot = next_slot[entry->target]++;
        offsets_[slot] = entry->offset;
        origins_[slot] = entry->origin;
    }
}

}  // namespace regrow

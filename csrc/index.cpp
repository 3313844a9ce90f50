#include "index.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace regrow {
namespace {

constexpr int kMaxPanel = 1 << 15;  // features: offsets have 16 bits
constexpr int kPayingSegment = 16;  // weights

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t whole_bands(int64_t features) { return ceil_div(features, kBand) * kBand; }

// Calls `visit(origin, target, source)`, both in features, for each piece in turn.
template <class Visit>
void for_each_piece(const Index& index, Visit visit) {
    const Pattern& pattern = *index.pattern;
    const auto at = [&](int32_t origin, uint32_t output, uint32_t input) {
        visit(origin, index.transposed ? input : output, index.transposed ? output : input);
    };
    if (index.filled) {
        for (int64_t output = 0; output < whole_bands(pattern.out_features); output += index.piece) {
            for (int64_t input = 0; input < whole_bands(pattern.in_features); input += index.piece)
                at(0, output, input);
        }
        return;
    }
    const int block = pattern.block, across = block / index.piece;
    for (int64_t row = 0; row * block < pattern.out_features; ++row) {
        for (int i = 0; i < across; ++i) {
            for (int j = 0; j < across; ++j) {
                for (int32_t n = pattern.row_starts[row]; n < pattern.row_starts[row + 1]; ++n)
                    at((n * across + i) * across + j, row * block + i * index.piece,
                       pattern.columns[n] * block + j * index.piece);
            }
        }
    }
}

// A single weight reads its source for one multiplication, so much of its panel should stay in the first-level cache.
// Blocks reuse what they read, so only a segment's sources need stay there, and the second level will do for the panel.
// But each panel costs a trip to the sums of every target, so it widens until a segment has enough weights to pay for
// that.
int panel_features(const Pattern& pattern, int64_t sources, int feature_bytes) {
    const double density = (pattern.count + 1.0) / ceil_div(pattern.out_features, pattern.block) /
                           ceil_div(pattern.in_features, pattern.block);
    const double cached =
        pattern.block == 1 ? (64 << 10) / feature_bytes : std::min(kBand / density, double(256 << 10) / feature_bytes);
    const int64_t widest = std::clamp<double>(kPayingSegment / density, cached, kMaxPanel);
    const int unit = std::max(pattern.block, kMaxPiece);
    return ceil_div(ceil_div(sources, ceil_div(sources, widest)), unit) * unit;  // panels of about one size
}

}  // namespace

double filled_density(const Pattern& pattern) {
    return double(pattern.count) / (whole_bands(pattern.out_features) * whole_bands(pattern.in_features));
}

template <class Position>
OwnedPattern::OwnedPattern(const Position* positions, int64_t count, int64_t out_features, int64_t in_features,
                           int block) {
    if (block != 1 && block != 4 && block != 8 && block != 16 && block != 32 && block != 64)
        throw std::invalid_argument("block must be 1, 4, 8, 16, 32 or 64");
    const int64_t across = ceil_div(block, kMaxPiece), pieces = count * across * across;
    if (std::min(out_features, in_features) < 1 || std::max({out_features, in_features, pieces}) > INT32_MAX) {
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
    pattern_ = {out_features, in_features, block, count, row_starts_.data(), columns_.data(), nullptr};
    if (block == 1 && filled_density(pattern_) >= kLeastFilled && height * width <= kMostFilledEntries) add_lines();
}

void OwnedPattern::add_lines() {
    const int64_t across = ceil_div(pattern_.in_features, kBand);
    lines_.resize(pattern_.out_features * across);
    for (int64_t row = 0; row < pattern_.out_features; ++row) {
        for (int32_t n = row_starts_[row]; n < row_starts_[row + 1]; ++n) {
            const uint32_t column = columns_[n];
            Line& line = lines_[row * across + column / kBand];
            if (line.count++ == 0) line.origin = n;
            line.mask[column % kBand / 8] |= 1 << column % 8;
        }
    }
    pattern_.lines = lines_.data();
}

template OwnedPattern::OwnedPattern(const int32_t*, int64_t, int64_t, int64_t, int);
template OwnedPattern::OwnedPattern(const int64_t*, int64_t, int64_t, int64_t, int);

OwnedIndex::OwnedIndex(const Pattern& pattern, bool transposed, bool filled, const Variant& variant) : index_{} {
    Index& index = index_;
    index.pattern = &pattern;
    index.transposed = transposed;
    index.filled = filled;
    index.targets = transposed ? pattern.in_features : pattern.out_features;
    index.sources = transposed ? pattern.out_features : pattern.in_features;
    index.piece = filled ? kMaxPiece : std::min(pattern.block, kMaxPiece);
    index.panel = filled ? kBand : panel_features(pattern, index.sources, variant.feature_bytes);
    index.bands = ceil_div(index.targets, kBand);
    index.panels = ceil_div(index.sources, index.panel);

    // A counting sort by cell. It is stable, so the single weights of each target stay in rising order.
    const uint32_t panel = index.panel;
    const auto cell_of = [&](uint32_t target, uint32_t source) {
        return target / kBand * index.panels + source / panel;
    };
    std::vector<int32_t> ends(index.bands * index.panels);
    for_each_piece(index, [&](int32_t, uint32_t target, uint32_t source) { ++ends[cell_of(target, source)]; });
    int32_t total = 0;
    for (int32_t& end : ends) total += std::exchange(end, total);
    std::vector<Entry> entries(total);
    for_each_piece(index, [&](int32_t n, uint32_t target, uint32_t source) {
        entries[ends[cell_of(target, source)]++] = {n, uint16_t(source % panel), uint16_t(target % kBand)};
    });

    offsets_.reserve(entries.size() + entries.size() / 8 + kOffsetsAhead);
    origins_.reserve(offsets_.capacity());
    cells_.push_back({0, 0});
    int32_t begin = 0;
    // A later panel may add to any piece of the last block.
    const int64_t padded_targets = ceil_div(index.targets, pattern.block) * pattern.block;
    for (const int32_t end : ends) {
        const int64_t cell = cells_.size() - 1;
        add_cell(entries.data() + begin, entries.data() + end,
                 cell % index.panels ? 0 : padded_targets - cell / index.panels * kBand);
        begin = end;
        index.most_slots = std::max<int64_t>(index.most_slots, offsets_.size() - cells_.back().slot);
        cells_.push_back({int64_t(segments_.size()), int64_t(offsets_.size())});
    }
    offsets_.resize(offsets_.size() + kOffsetsAhead);
    index.cells = cells_.data();
    index.segments = segments_.data();
    index.offsets = offsets_.data();
    index.origins = origins_.data();
}

// The targets before `covered` get a segment even if they have no weights.
void OwnedIndex::add_cell(const Entry* begin, const Entry* end, int64_t covered) {
    const int step = index_.piece == 1 ? kStep : 1;
    std::array<int, kBand> lengths{};
    for (const Entry* entry = begin; entry != end; ++entry) ++lengths[entry->target];
    const int64_t first = segments_.size();
    for (uint16_t target = 0; target < kBand; target += index_.piece) {
        if (lengths[target] || target < covered)
            segments_.push_back({target, uint16_t(ceil_div(lengths[target], step) * step)});
    }
    // In order of length, the processor predicts where most segments end.
    std::sort(segments_.begin() + first, segments_.end(),
              [](Segment a, Segment b) { return std::tie(b.slots, a.target) < std::tie(a.slots, b.target); });

    std::array<int64_t, kBand> next_slot;
    int64_t slots = offsets_.size();
    for (size_t s = first; s < segments_.size(); slots += segments_[s++].slots) next_slot[segments_[s].target] = slots;
    offsets_.resize(slots, index_.panel);
    origins_.resize(slots);
    for (const Entry* entry = begin; entry != end; ++entry) {
        const int64_t slot = next_slot[entry->target]++;
        offsets_[slot] = entry->offset;
        origins_[slot] = entry->origin;
    }
    for (size_t s = first; s < segments_.size(); ++s) {
        for (int64_t slot = next_slot[segments_[s].target]; slot % step; ++slot) origins_[slot] = origins_[slot - 1];
    }
}

}  // namespace regrow

#include "index.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace regrow {
namespace {

constexpr int kMaxKc = 1 << 15;     // features: offsets have 16 bits
constexpr int kPayingSegment = 16;  // weights

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t whole_panels(int64_t features) { return ceil_div(features, kPanel) * kPanel; }

// Calls `visit(origin, target, source)`, both in features, for each piece in turn.
template <class Visit>
void for_each_piece(const Index& index, Visit visit) {
    const Pattern& pattern = *index.pattern;
    const auto at = [&](int32_t origin, uint32_t output, uint32_t input) {
        visit(origin, index.transposed ? input : output, index.transposed ? output : input);
    };
    if (index.filled) {
        for (int64_t output = 0; output < whole_panels(pattern.out_features); output += kMaxPiece) {
            for (int64_t input = 0; input < whole_panels(pattern.in_features); input += kMaxPiece) at(0, output, input);
        }
        return;
    }
    const Shape block = pattern.block;
    const int across = block.inputs / index.piece.inputs;
    for (int64_t row = 0; row * block.outputs < pattern.out_features; ++row) {
        for (int i = 0; i < across; ++i) {
            for (int j = 0; j < across; ++j) {
                for (int32_t n = pattern.row_starts[row]; n < pattern.row_starts[row + 1]; ++n)
                    at((n * across + i) * across + j, row * block.outputs + i * kMaxPiece,
                       pattern.columns[n] * block.inputs + j * kMaxPiece);
            }
        }
    }
}

// A single weight reads its source for one multiplication, so most of the kc packed sources should stay in the
// first-level cache. Blocks reuse what they read, so the second level will do. But each tile loads and stores the sums
// of all its targets, so kc grows until a segment has enough weights to pay for that.
int choose_kc(const Pattern& pattern, int64_t sources, int feature_bytes) {
    const double density = (pattern.nnz + 1.0) / ceil_div(pattern.out_features, pattern.block.outputs) /
                           ceil_div(pattern.in_features, pattern.block.inputs);
    const double cached = pattern.block.inputs == 1 ? (64 << 10) / feature_bytes
                                                    : std::min(kPanel / density, double(256 << 10) / feature_bytes);
    const int64_t widest = std::clamp<double>(kPayingSegment / density, cached, kMaxKc);
    const int unit = std::max(pattern.block.outputs, kMaxPiece);
    return ceil_div(ceil_div(sources, ceil_div(sources, widest)), unit) * unit;  // tiles of about one size
}

}  // namespace

double filled_density(const Pattern& pattern) {
    const double weights = double(pattern.nnz) * pattern.block.outputs * pattern.block.inputs;
    return weights / (whole_panels(pattern.out_features) * whole_panels(pattern.in_features));
}

template <class Position>
OwnedPattern::OwnedPattern(const Position* positions, int64_t count, int64_t out_features, int64_t in_features,
                           Shape block) {
    const int side = block.outputs;
    const bool known = side == 1 || side == 4 || side == 8 || side == 16 || side == 32 || side == 64;
    if (!known || (block.inputs != side && (side != 4 || block.inputs != 1)))
        throw std::invalid_argument("block must be 1, 4, 8, 16, 32 or 64 a side, or 4 x 1");
    const int64_t across = ceil_div(side, kMaxPiece), pieces = count * across * across;
    if (std::min(out_features, in_features) < 1 || std::max({out_features, in_features, pieces}) > INT32_MAX) {
        throw std::invalid_argument("a layer needs 1 to 2^31 - 1 features on each side, and fewer than 2^31 blocks");
    }
    const int64_t height = ceil_div(out_features, side), width = ceil_div(in_features, block.inputs);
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
    const bool fillable = out_features % side == 0 && in_features % block.inputs == 0 &&
                          out_features * in_features <= kMostFilledEntries;
    if (fillable && filled_density(pattern_) >= kLeastFilled) add_bitmaps();
}

void OwnedPattern::add_bitmaps() {
    const int64_t across = ceil_div(pattern_.in_features, kPanel), rows = row_starts_.size() - 1;
    const int inputs = pattern_.block.inputs;
    bitmaps_.resize(ceil_div(pattern_.out_features, 4) * 4 / pattern_.block.outputs * across);
    for (int64_t row = 0; row < rows; ++row) {
        for (int32_t n = row_starts_[row]; n < row_starts_[row + 1]; ++n) {
            const uint32_t column = columns_[n] * inputs;
            Bitmap& bitmap = bitmaps_[row * across + column / kPanel];
            if (bitmap.nnz++ == 0) bitmap.origin = n;
            for (int i = 0; i < inputs; i += 8)
                bitmap.mask[(column % kPanel + i) / 8] |= ((1 << std::min(inputs, 8)) - 1) << column % 8;
        }
    }
    pattern_.bitmaps = bitmaps_.data();
}

template OwnedPattern::OwnedPattern(const int32_t*, int64_t, int64_t, int64_t, Shape);
template OwnedPattern::OwnedPattern(const int64_t*, int64_t, int64_t, int64_t, Shape);

OwnedIndex::OwnedIndex(const Pattern& pattern, bool transposed, bool filled, const Variant& variant) : index_{} {
    Index& index = index_;
    index.pattern = &pattern;
    index.transposed = transposed;
    index.filled = filled;
    index.targets = transposed ? pattern.in_features : pattern.out_features;
    index.sources = transposed ? pattern.out_features : pattern.in_features;
    index.piece = filled || pattern.block.inputs > kMaxPiece ? Shape{kMaxPiece, kMaxPiece} : pattern.block;
    index.piece_targets = transposed ? index.piece.inputs : index.piece.outputs;
    index.piece_sources = transposed ? index.piece.outputs : index.piece.inputs;
    index.piece_size = index.piece.outputs * index.piece.inputs;
    index.kc = filled ? kPanel : choose_kc(pattern, index.sources, variant.feature_bytes);
    index.panels = ceil_div(index.targets, kPanel);
    index.k_tiles = ceil_div(index.sources, index.kc);

    // A counting sort by tile. It is stable, so the single weights of each target stay in rising order.
    const uint32_t kc = index.kc;
    const auto tile_of = [&](uint32_t target, uint32_t source) {
        return target / kPanel * index.k_tiles + source / kc;
    };
    std::vector<int32_t> ends(index.panels * index.k_tiles);
    for_each_piece(index, [&](int32_t, uint32_t target, uint32_t source) { ++ends[tile_of(target, source)]; });
    int32_t total = 0;
    for (int32_t& end : ends) total += std::exchange(end, total);
    std::vector<Entry> entries(total);
    for_each_piece(index, [&](int32_t n, uint32_t target, uint32_t source) {
        entries[ends[tile_of(target, source)]++] = {n, uint16_t(source % kc), uint16_t(target % kPanel)};
    });

    offsets_.reserve(entries.size() + entries.size() / 8 + kOffsetsAhead);
    origins_.reserve(offsets_.capacity());
    tiles_.push_back({0, 0});
    int32_t begin = 0;
    // A later tile may add to any piece of the last block.
    const int side = transposed ? pattern.block.inputs : pattern.block.outputs;
    const int64_t padded_targets = ceil_div(index.targets, side) * side;
    for (const int32_t end : ends) {
        const int64_t tile = tiles_.size() - 1;
        add_tile(entries.data() + begin, entries.data() + end,
                 tile % index.k_tiles ? 0 : padded_targets - tile / index.k_tiles * kPanel);
        begin = end;
        index.most_slots = std::max<int64_t>(index.most_slots, offsets_.size() - tiles_.back().slot);
        tiles_.push_back({int64_t(segments_.size()), int64_t(offsets_.size())});
    }
    offsets_.resize(offsets_.size() + kOffsetsAhead);
    index.tiles = tiles_.data();
    index.segments = segments_.data();
    index.offsets = offsets_.data();
    index.origins = origins_.data();
}

// The targets before `covered` get a segment even if they have no weights.
void OwnedIndex::add_tile(const Entry* begin, const Entry* end, int64_t covered) {
    const int step = index_.piece_size == 1 ? kStep : 1;
    std::array<int, kPanel> lengths{};
    for (const Entry* entry = begin; entry != end; ++entry) ++lengths[entry->target];
    const int64_t first = segments_.size();
    for (uint16_t target = 0; target < kPanel; target += index_.piece_targets) {
        if (lengths[target] || target < covered)
            segments_.push_back({target, uint16_t(ceil_div(lengths[target], step) * step)});
    }
    // In order of length, the processor predicts where most segments end.
    std::sort(segments_.begin() + first, segments_.end(),
              [](Segment a, Segment b) { return std::tie(b.slots, a.target) < std::tie(a.slots, b.target); });

    std::array<int64_t, kPanel> next_slot;
    int64_t slots = offsets_.size();
    for (size_t s = first; s < segments_.size(); slots += segments_[s++].slots) next_slot[segments_[s].target] = slots;
    offsets_.resize(slots, index_.kc);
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

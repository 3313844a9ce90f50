// All the layers of a transformer in one call. Activations stay in panels from the first layer to the last.
#pragma once

#include "inference/attention.h"

namespace regrow::inference {
namespace {

class Transformer {
public:
    Transformer(Arena& arena, const Architecture& shape, const Batch& batch, int threads)
        : shape_(shape), batch_(batch), tiling_(batch.count, threads), cache_(batch.cache) {
        const int64_t panels = tiling_.panels, turning = batch.cosines ? panels : 0;
        hidden_ = arena.take(shape.width, panels);
        queries_ = arena.take(shape.heads * shape.head_size, panels);
        cosines_ = arena.take(shape.head_size, turning);
        sines_ = arena.take(shape.head_size, turning);
        if (!batch.cache.keys) {
            const int64_t head = panels * kWidth * shape.head_size;
            cache_ = {reinterpret_cast<float*>(arena.take(2 * shape.key_heads * head / kWidth)), 0,
                      shape.key_heads * head, head};
        }
    }

    // Every token's key must be there before any attends, so the threads meet twice in a layer.
    void run(const Layer* layers, int64_t depth) const {
        for (int64_t index = 0; index < depth; ++index) {
            float* const keys = cache_.keys + index * cache_.layer;
            tiling_.each([&](Range tile) {
                if (index == 0) read(tile);
                project(layers[index], tile, keys);
            });
            tiling_.each([&](Range tile) {
                attend_all(layers[index], tile, keys);
                finish(layers[index], tile);
                if (index == depth - 1) write(tile);
            });
        }
    }

private:
    // What one tile works in.
    struct Room {
        Input input;
        Panels normed, wide;
    };

    Room room_for(Range tile, int64_t wide) const {
        const int64_t most = max(max(wide, shape_.width), shape_.heads * shape_.head_size);
        Room room = in_scratch(Scratch::local, [&](Arena& arena) {
            return Room{Input(arena, most), arena.take(shape_.width, tile.size()), arena.take(wide, tile.size())};
        });
        room.input.lone = batch_.count == 1;
        return room;
    }

    const Token* tokens_of(int64_t panel) const { return batch_.tokens + panel * kWidth; }
    int64_t count_in(int64_t panel) const { return batch_.count - panel * kWidth; }

    void read(Range tile) const {
        for (int64_t panel = tile.begin; panel < tile.end; ++panel) {
            const auto fill = [&](const float* rows, int64_t features, Panels panels) {
                const auto row = [&](int lane) { return rows + tokens_of(panel)[lane].row * features; };
                if (rows) read_rows(row, count_in(panel), features, panels[panel]);
            };
            fill(batch_.x, shape_.width, hidden_);
            fill(batch_.cosines, shape_.head_size, cosines_);
            fill(batch_.sines, shape_.head_size, sines_);
        }
    }

    void write(Range tile) const {
        for (int64_t panel = tile.begin; panel < tile.end; ++panel) {
            const auto row = [&](int lane) { return batch_.y + tokens_of(panel)[lane].row * shape_.width; };
            write_rows(row, count_in(panel), shape_.width, hidden_[panel]);
        }
    }

    // The input of a layer's first or second half.
    Input& entering(const Norm& norm, Panels hidden, Room& room) const {
        if (shape_.norms_first) normalise(norm, shape_.width, hidden, room.normed);
        return room.input.of(shape_.norms_first ? room.normed : hidden, shape_.width);
    }

    void leave(const Norm& norm, const Matrix& last, Input& input, Panels hidden) const {
        multiply(last, input, hidden, Join::add, tiling_.inner_threads);
        if (!shape_.norms_first) normalise(norm, shape_.width, hidden, hidden);
    }

    // The three projections share one quantised input. Keys and values then go to the cache, as rows.
    void project(const Layer& layer, Range tile, float* keys) const {
        const int64_t size = shape_.head_size, heads = shape_.heads, key_heads = shape_.key_heads;
        Room room = room_for(tile, (heads + 2 * key_heads) * size);
        Input& input = entering(layer.norms[0], hidden_.part(tile), room);
        Panels target = room.wide;
        for (const Matrix* matrix : layer.projections) {
            if (!matrix) break;
            multiply(*matrix, input, target, Join::replace, tiling_.inner_threads);
            target = target.from_feature(matrix->outputs);
        }
        for (int64_t panel = tile.begin; panel < tile.end; ++panel) {
            Vec* const projected = room.wide[panel - tile.begin];
            for (int64_t head = 0; batch_.cosines && head < heads + key_heads; ++head)
                rotate(projected + head * size, size, cosines_[panel], sines_[panel]);
            __builtin_memcpy(queries_[panel], projected, heads * size * sizeof(Vec));
            float* rows[kWidth];
            for (int lane = 0; lane < min(kWidth, count_in(panel)); ++lane) {
                const Token& token = tokens_of(panel)[lane];
                rows[lane] = keys + batch_.samples[token.sample].offset + token.slot * size;
            }
            for (int64_t head = 0; head < 2 * key_heads; ++head) {
                const int64_t offset = head / key_heads * cache_.values + head % key_heads * cache_.head;
                write_rows([&](int lane) { return rows[lane] + offset; }, count_in(panel), size,
                           projected + (heads + head) * size);
            }
        }
    }

    void attend_all(const Layer& layer, Range tile, const float* keys) const {
        const Range tokens{tile.begin * kWidth, min(tile.end * kWidth, batch_.count)};
        for (int64_t first = tokens.begin; first < tokens.end;) {
            const Sample& sample = batch_.samples[batch_.tokens[first].sample];
            const Range own{first, min(min(sample.end, tokens.end), (first / kWidth + kRegisters / 8) * kWidth)};
            attend_part(layer, sample, own, keys + sample.offset);
            first = own.end;
        }
    }

    // Some tokens of one sample, in as many panels as the registers hold.
    void attend_part(const Layer& layer, const Sample& sample, Range own, const float* keys) const {
        const Range panels{own.begin / kWidth, ceil_div(own.end, kWidth)};
        const int64_t size = shape_.head_size, heads = shape_.heads;
        Ints sees[kTile];
        int count = 0;
        for (int64_t i = 0; i < panels.size() * kWidth; ++i) {
            const int64_t token = panels.begin * kWidth + i;
            const int seen = own.begin <= token && token < own.end ? batch_.tokens[token].sees : -1;
            count = max(count, sees[i / kWidth][i % kWidth] = seen);
        }
        const int threads = tiling_.inner_threads, parts = count * heads * size < 32768 ? 1 : min(threads, heads);
        parallel_for(parts, threads, [&](int64_t part) {
            Vec* const room = in_scratch(Scratch::staging,
                                         [&](Arena& arena) { return arena.take(round_up(count, 4) * kTile + size); });
            const Range mine = share(heads, parts, part);
            for (int64_t index = mine.begin; index < mine.end; ++index) {
                const float* const rows = keys + index / (heads / shape_.key_heads) * cache_.head;
                const Head head{rows, rows + cache_.values, sample.visible, size, layer.scale * kLog2E};
                const Panels queries = queries_.part(panels).from_feature(index * size);
                if (batch_.decoding) {
                    attend_alone(head, queries[0], own.begin % kWidth, count, room);
                } else {
                    with_constant<1, 2, 3, 4>(queries.count, [&](auto n) {
                        if constexpr (n <= kRegisters / 8) attend<n>(head, queries, sees, count, room);
                    });
                }
            }
        });
    }

    // What follows attention: its output layer, and the feed-forward network.
    void finish(const Layer& layer, Range tile) const {
        const Panels hidden = hidden_.part(tile);
        Room room = room_for(tile, layer.up->outputs);
        leave(layer.norms[0], *layer.mix, room.input.of(queries_.part(tile), layer.mix->inputs), hidden);
        Extent extents[kTile];
        Input& input = entering(layer.norms[1], hidden, room);
        expand(layer.gate, *layer.up, shape_.activation, input, room.wide, extents, tiling_.inner_threads);
        leave(layer.norms[1], *layer.down, room.input.of(room.wide, layer.up->outputs, extents), hidden);
    }

    const Architecture& shape_;
    const Batch& batch_;
    const Tiling tiling_;
    Cache cache_;
    Panels hidden_, queries_, cosines_, sines_;
};

void transform(const Architecture& shape, const Layer* layers, int64_t depth, const Batch& batch, int threads) {
    in_scratch(Scratch::shared, [&](Arena& arena) {
        return Transformer(arena, shape, batch, threads);
    }).run(layers, depth);
}

}  // namespace
}  // namespace regrow::inference

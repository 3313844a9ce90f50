// Self-attention, forward and backward, in memory that grows with the tokens and not with their square.
//
// A task is one head of keys in one sample. It takes the queries a tile at a time, across the lanes, so that a softmax
// needs no sum across them, and skips the keys before the first and after the last that the tile sees. Backward works
// the weights out again. It is all in fp32, but that `Paired` rounds the factors of the products to bfloat16.
#pragma once

#include "base/dtypes.h"
#include "base/runtime.h"
#include "dense/dropout.h"
#include "dense/product.h"

namespace regrow::dense {
namespace {

constexpr int kTile = kAcross * kWidth;  // queries
static_assert(kTile <= 32, "a key has one bit for each query of a tile");

// What a tile of queries sees: for each key a bit for each query, and the keys that have any.
struct Sight {
    Range keys;  // in multiples of kLowStrip
    const uint32_t* bits;
};

// Picks the first or second of each pair of elements for both, or with 2 swaps them.
template <int Which>
struct InPairs {
    static constexpr int at(int i) { return Which == 2 ? i ^ 1 : i / 2 * 2 + Which; }
};

// Each pair of features, as a complex number, times that of `turns` or its conjugate.
template <bool Back>
REGROW_INLINE Vec rotated(Vec x, Vec turns) {
    const Vec sines = shuffle<InPairs<1>>(turns, turns), signs = (lane_numbers() & 1) == Back ? all(-1) : all(1);
    return x * shuffle<InPairs<0>>(turns, turns) + shuffle<InPairs<2>>(x, x) * (sines * signs);
}

// The same in place, where each feature of the first half is paired with that of the second.
template <bool Back>
REGROW_INLINE void rotate_halves(Vec* row, const float* turns, int64_t half) {
    float* const x = reinterpret_cast<float*>(row);
    for (int64_t at = 0; at < half; at += kWidth) {
        const Vec real = load_up_to(x + at, half - at), imaginary = load_up_to(x + half + at, half - at);
        const Vec cosines = load_up_to(turns + at, half - at);
        const Vec sines = load_up_to(turns + half + at, half - at) * (Back ? -1.f : 1.f);
        store_up_to(x + at, real * cosines - imaginary * sines, half - at);
        store_up_to(x + half + at, real * sines + imaginary * cosines, half - at);
    }
}

template <class T, bool Paired>
class HeadTask {
public:
    // Tasks are numbered by sample, and then by head of keys. This thread will likely take task `later` next.
    HeadTask(const Attention& op, int64_t task, int64_t later)
        : op_(op),
          dropper_(op.dropout),
          sample_(task / op.key_heads),
          key_head_(task % op.key_heads),
          later_(later),
          tokens_(round_up(op.tokens, kLowStrip)),
          vectors_(round_up(op.features, kTile) / kWidth) {
        // An odd number of cache lines between rows spreads a column over the sets of the cache.
        const int64_t stride = (ceil_div(vectors_ * kWidth, 16) | 1) * 16 / kWidth, features = vectors_ * kWidth;
        const int64_t tables = op.grad_queries.data ? 4 + Paired : 2, bits = ceil_div(tokens_, kWidth);
        const int64_t size = (tables * tokens_ + 3 * kTile) * stride + (features + 2 * tokens_) * kAcross + bits;
        Vec* next = reinterpret_cast<Vec*>(scratch(Scratch::local, size * kWidth));
        const auto take = [&](int64_t rows, int64_t each) {
            next += rows * each;
            return Vectors{next - rows * each, each};
        };
        keys_ = take(tokens_, stride), values_ = take(tokens_, stride);
        if (tables > 2) grad_keys_ = take(tokens_, stride), grad_values_ = take(tokens_, stride);
        mixed_ = tables == 2 ? values_ : Paired ? take(tokens_, stride) : keys_;
        queries_ = take(kTile, stride), grads_ = take(kTile, stride), result_ = take(kTile, stride);
        across_ = take(features, kAcross), weights_ = take(tokens_, kAcross), grad_weights_ = take(tokens_, kAcross);
        bits_ = reinterpret_cast<uint32_t*>(next);
    }

    void run() {
        const bool backward = op_.grad_queries.data;
        const Range tokens{0, tokens_};
        read(op_.keys, key_head_, tokens, op_.turns, keys_);
        read(op_.values, key_head_, tokens, nullptr, values_);
        if constexpr (Paired) {
            pair_in_columns(backward ? keys_ : values_, tokens_, vectors_, mixed_);
            pair_in_rows(keys_, tokens_, vectors_, keys_);
            if (backward) pair_in_rows(values_, tokens_, vectors_, values_);
        }
        if (backward) zero(grad_keys_.data, 2 * tokens_ * grad_keys_.stride * kWidth);
        const int64_t group = op_.heads / op_.key_heads;
        for (int64_t first = 0; first < op_.tokens; first += kTile) {
            const Sight sight = sight_of(first);
            for (int64_t head = key_head_ * group; head < (key_head_ + 1) * group; ++head) {
                fetch_later(op_.keys, false, first);
                weigh(head, first, sight);
                fetch_later(op_.values, false, first);
                backward ? tile_backward(head, first, sight.keys) : tile_forward(head, first, sight.keys);
            }
        }
        if (!backward) return;
        write(grad_keys_, tokens, op_.turns, op_.grad_keys, key_head_);
        write(grad_values_, tokens, nullptr, op_.grad_values, key_head_);
    }

private:
    static constexpr int kInLane = Paired ? 2 : 1;  // numbers of a product's factor

    T* row_of(const Heads& array, int64_t head, int64_t token) const {
        return static_cast<T*>(array.data) + sample_ * array.batch_stride + token * array.token_stride +
               head * array.head_stride;
    }

    // A head's rows are short and far apart, so the processor does not fetch them ahead. Between its products, a task
    // therefore fetches a tile of one array of the later task. Long sequences have enough to do without that.
    // Unless it is inlined, GCC takes it for a function without effect.
    REGROW_INLINE void fetch_later(const Heads& array, bool of_queries, int64_t first) const {
        constexpr int64_t kMostTokens = 512;
        if (later_ >= op_.batch * op_.key_heads || op_.tokens > kMostTokens) return;
        const int64_t head = later_ % op_.key_heads * (of_queries ? op_.heads / op_.key_heads : 1);
        const int64_t samples = later_ / op_.key_heads - sample_;
        for (int64_t token = first; token < min(first + kTile, op_.tokens); ++token) {
            const T* const row = row_of(array, head, token) + samples * array.batch_stride;
            for (int64_t at = 0; at < op_.features; at += 64 / sizeof(T)) __builtin_prefetch(row + at, 0, 2);
        }
    }

    // Tokens and features past the last become zeros.
    void read(const Heads& array, int64_t head, Range tokens, const float* turns, Vectors to) const {
        const int64_t features = op_.features;
        const bool pairs = turns && !op_.halves, halves = turns && op_.halves;
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            Vec* const row = to[token - tokens.begin];
            const T* const from = row_of(array, head, min(token, op_.tokens - 1));
            const T* const later = row_of(array, head, min(token + kTile, op_.tokens - 1));
            int64_t at = 0;
            for (; token < op_.tokens && at < features; at += kWidth) {
                __builtin_prefetch(later + at, 0, 2);
                const Vec v = load_up_to(from + at, features - at);
                row[at / kWidth] =
                    pairs ? rotated<false>(v, load_up_to(turns + token * features + at, features - at)) : v;
            }
            for (; at < vectors_ * kWidth; at += kWidth) row[at / kWidth] = Vec{};
            if (halves && token < op_.tokens) rotate_halves<false>(row, turns + token * features, features / 2);
        }
    }

    // With `turns` it undoes the rotation, as a gradient needs.
    void write(Vectors from, Range tokens, const float* turns, const Heads& array, int64_t head) const {
        const int64_t features = op_.features;
        const bool pairs = turns && !op_.halves, halves = turns && op_.halves;
        for (int64_t token = tokens.begin; token < min(tokens.end, op_.tokens); ++token) {
            T* const to = row_of(array, head, token);
            const T* const later = row_of(array, head, min(token + kTile, op_.tokens - 1));
            if (halves) rotate_halves<true>(from[token - tokens.begin], turns + token * features, features / 2);
            for (int64_t at = 0; at < features; at += kWidth) {
                __builtin_prefetch(later + at, 1, 2);
                Vec v = from[token - tokens.begin][at / kWidth];
                if (pairs) v = rotated<true>(v, load_up_to(turns + token * features + at, features - at));
                store_up_to(to + at, v, features - at);
            }
        }
    }

    // The scores of a tile's `rows` with each of these rows of `table`, with the tile across the lanes.
    void score(Vectors table, Range keys, Vectors rows, Vectors to) const {
        for (int64_t v = 0; v < kAcross; ++v) {
            for (int64_t column = 0; column < vectors_ / kInLane; ++column) {
                Vec square[kWidth];
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) {
                    const Vec* const from = rows[v * kWidth + i] + column * kInLane;
                    square[i] = Paired ? round_both(from[0], from[1]) : from[0];
                }
                transpose(square);
                REGROW_UNROLL
                for (int i = 0; i < kWidth; ++i) across_[column * kWidth + i][v] = square[i];
            }
        }
        multiply<false, Paired>(table.from(keys.begin).scalars(), {across_.data, kAcross}, keys.size(),
                                ceil_div(op_.features, kInLane), kAcross, {to[keys.begin], kAcross});
    }

    // For each query of the tile, the sum of the rows of `mixed_` by its weights, which it may overwrite.
    void mix(Vectors weights, Range keys) const {
        const Vectors seen{weights[keys.begin], kAcross};
        if (Paired) pair_in_columns(seen, keys.size(), kAcross, seen);
        multiply<false, Paired>(seen.transposed(), mixed_.from(keys.begin / kInLane), kTile, keys.size() / kInLane,
                                vectors_, result_);
    }

    // The transpose of `mix`: adds the tile's `rows` to those of `table`, by their weights. It may overwrite the rows,
    // and `weights_`.
    void spread(Vectors weights, Range keys, Vectors rows, Vectors table) const {
        const Vectors seen{weights[keys.begin], kAcross}, factor = Paired ? Vectors{weights_.data, kAcross / 2} : seen;
        if (Paired) pair_in_rows(seen, keys.size(), kAcross, factor), pair_in_columns(rows, kTile, vectors_, rows);
        multiply<true, Paired>(factor.scalars(), rows, keys.size(), kTile / kInLane, vectors_, table.from(keys.begin));
    }

    Sight sight_of(int64_t first) const {
        const int64_t queries = min(kTile, op_.tokens - first), end = op_.causal ? first + queries : op_.tokens;
        const uint32_t everyone = ~uint32_t{} >> (32 - queries);
        uint32_t* const bits = bits_;
        if (op_.mask) {
            const bool shared = op_.mask_queries == 1;
            const int64_t row = sample_ % op_.mask_batch * op_.mask_queries + (shared ? 0 : first);
            zero(bits, end);
            for (int64_t query = 0; query < (shared ? 1 : queries); ++query) {
                const uint8_t* const seen = reinterpret_cast<const uint8_t*>(op_.mask) + (row + query) * op_.tokens;
                const uint32_t bit = shared ? everyone : uint32_t{1} << query;
                for (int64_t key = 0; key < end; ++key) bits[key] |= seen[key] ? bit : 0;
            }
        } else {
            for (int64_t key = 0; key < end; ++key) bits[key] = everyone;
        }
        for (int64_t key = first; op_.causal && key < end; ++key) bits[key] &= ~uint32_t{} << (key - first);
        for (int64_t key = end; key < round_up(end, kLowStrip); ++key) bits[key] = 0;
        Range keys{0, end};
        while (keys.size() && !bits[keys.end - 1]) --keys.end;
        while (keys.size() && !bits[keys.begin]) ++keys.begin;
        return {{keys.begin / kLowStrip * kLowStrip, round_up(keys.end, kLowStrip)}, bits};
    }

    // Leaves the softmax in `weights_`, times a factor for each query that `inverses_` undoes.
    void weigh(int64_t head, int64_t first, Sight sight) {
        read(op_.queries, head, {first, first + kTile}, op_.turns, queries_);
        score(keys_, sight.keys, queries_, weights_);
        const float scale = op_.scale * kLog2E;
        const Range keys = sight.keys;
        Vec* const weights = weights_.data;
        Vec most[kAcross], total[kAcross] = {};
        for (Vec& each : most) each = all(-__FLT_MAX__);
        for (int64_t key = keys.begin; key < keys.end; ++key) {
            REGROW_UNROLL
            for (int v = 0; v < kAcross; ++v) {
                const Bits own = (Bits{} + 1) << (lane_numbers() + v * kWidth);
                Vec& weight = weights[key * kAcross + v];
                weight = (own & sight.bits[key]) == 0 ? all(-__builtin_inff()) : weight * scale;
                most[v] = at_least(most[v], weight);
            }
        }
        static_assert(kLowStrip * kAcross % kBatchVectors == 0 && kBatchVectors % kAcross == 0);
        for (int64_t at = keys.begin * kAcross; at < keys.end * kAcross; at += kBatchVectors) {
            Batch powers;
            REGROW_UNROLL
            for (int i = 0; i < kBatchVectors; ++i) powers.parts[i] = weights[at + i] - most[i % kAcross];
            const Batch values = exp2(powers);
            // What is cut off is far below rounding, and would make subnormal numbers, which are slow.
            REGROW_UNROLL
            for (int i = 0; i < kBatchVectors; ++i)
                total[i % kAcross] += weights[at + i] = powers.parts[i] < -50 ? Vec{} : values.parts[i];
        }
        for (int v = 0; v < kAcross; ++v) inverses_[v] = total[v] == 0 ? Vec{} : 1 / total[v];
    }

    Bits dropout_starts(int64_t head, int64_t first) const {
        Bits starts{};
        for (int i = 0; dropper_.drops() && i < kWidth; ++i)
            starts[i] = dropper_.start_of((sample_ * op_.heads + head) * op_.tokens + first + i);
        return starts;
    }

    void tile_forward(int64_t head, int64_t first, Range keys) const {
        const Dropper dropper = dropper_;
        for (int v = 0; v < kAcross; ++v) {
            const Bits starts = dropout_starts(head, first + v * kWidth);
            const Vec inverse = inverses_[v];
            Vec* const weights = weights_.data + v;
            for (int64_t key = keys.begin; key < keys.end; ++key)
                weights[key * kAcross] *= dropper.drops() ? inverse * dropper.factors(starts + uint32_t(key)) : inverse;
        }
        fetch_later(op_.queries, true, first);
        mix(weights_, keys);
        fetch_later(op_.output, true, first);
        write(result_, {first, first + kTile}, nullptr, op_.output, head);
    }

    void tile_backward(int64_t head, int64_t first, Range keys) const {
        read(op_.output, head, {first, first + kTile}, nullptr, grads_);
        score(values_, keys, grads_, grad_weights_);
        fetch_later(op_.queries, true, first);
        const Dropper dropper = dropper_;
        const float scale = op_.scale;
        for (int v = 0; v < kAcross; ++v) {
            const Bits starts = dropout_starts(head, first + v * kWidth);
            const Vec inverse = inverses_[v];
            Vec *const weights = weights_.data + v, *const grads = grad_weights_.data + v;
            Vec along{};
            for (int64_t key = keys.begin; key < keys.end; ++key) {
                const int64_t at = key * kAcross;
                const Vec kept = dropper.drops() ? dropper.factors(starts + uint32_t(key)) : all(1);
                const Vec weight = weights[at] * inverse, grad = grads[at] * kept * weight;
                along += grad;
                grads[at] = grad;
                weights[at] = kept == 0 ? -weight : weight;  // the sign keeps the mask for the next loop
            }
            const Vec gain = all(dropper.gain());
            for (int64_t at = keys.begin * kAcross; at < keys.end * kAcross; at += kAcross) {
                grads[at] = (grads[at] + minus_abs(weights[at]) * along) * scale;
                weights[at] = at_least(weights[at], Vec{}) * gain;
            }
        }
        fetch_later(op_.output, true, first);
        spread(weights_, keys, grads_, grad_values_);
        fetch_later(op_.grad_values, false, first);
        spread(grad_weights_, keys, queries_, grad_keys_);
        fetch_later(op_.grad_keys, false, first);
        mix(grad_weights_, keys);
        fetch_later(op_.grad_queries, true, first);
        write(result_, {first, first + kTile}, op_.turns, op_.grad_queries, head);
    }

    const Attention op_;
    const Dropper dropper_;
    const int64_t sample_, key_head_, later_, tokens_, vectors_;
    Vectors keys_, values_, grad_keys_{}, grad_values_{};  // a row for each token
    Vectors mixed_;                                        // the values forward, and the keys backward
    Vectors queries_, grads_, result_;                     // a row for each query of the tile
    Vectors across_, weights_, grad_weights_;              // the tile across the lanes, for each feature or key
    uint32_t* bits_;
    Vec inverses_[kAcross];
};

void attend(const Attention& op, int threads) {
    constexpr double kLittleWork = 1 << 19;
    if (double(op.batch) * op.heads * op.tokens * op.tokens * op.features < kLittleWork) threads = 1;
    const auto run = [&](auto type, auto paired) {
        parallel_for(op.batch * op.key_heads, threads, [&](int64_t i) {
            HeadTask<decltype(type), decltype(paired)::value>(op, i, i + threads).run();
        });
    };
    if constexpr (kHasPairs) {
        if (op.paired) return run(BFloat16{}, std::true_type{});
    }
    with_type(op.dtype, [&](auto type) { run(type, std::false_type{}); });
}

}  // namespace
}  // namespace regrow::dense

// A tile through a matrix, with the bias, the residual and the activation applied while the sums are at hand.
#pragma once

#include "inference/row.h"

namespace regrow::inference {
namespace {

// Outputs are computed so many at a time, and then activated while they are in the first-level cache.
constexpr int64_t kChunk = 32;
constexpr int kMostParts = 32;

// With few tokens a product waits for its weights, and the processor's own prefetching does not look far enough.
constexpr int64_t kStepsAhead = 256;

// How a product meets what its target holds.
enum class Join { replace, add, multiply };

REGROW_INLINE void put(Vec& target, Vec value, Join join) {
    target = join == Join::replace ? value : join == Join::add ? target + value : target * value;
}

// Call `run` with constants for the first and the count of as many of N panels as the registers hold sums for.
template <int N, int Outputs, class Run>
REGROW_INLINE void in_passes(Run run) {
    constexpr int most = kRegisters / 2 / Outputs;
    run(std::integral_constant<int, 0>{}, std::integral_constant<int, min(N, most)>{});
    if constexpr (N > most) run(std::integral_constant<int, most>{}, std::integral_constant<int, N - most>{});
}

// `Outputs` outputs from `first`, for `Count` of the tile's N panels. `y` starts at that output.
template <Form Kind, int Outputs, int N, int First, int Count>
REGROW_INLINE void int8_outputs(const Matrix& matrix, const Input& x, int64_t first, Panels y, Join join) {
    Ints sums[Outputs][Count];
    REGROW_UNROLL
    for (int o = 0; o < Outputs; ++o) {
        REGROW_UNROLL
        for (int p = 0; p < Count; ++p) sums[o][p] = x.quantisers[First + p].zero * -matrix.sums[first + o];
    }
    const auto step = [&](auto input, auto weights) REGROW_INLINE_LAMBDA {
        Bytes inputs[Count];
        REGROW_UNROLL
        for (int p = 0; p < Count; ++p) inputs[p] = input(First + p);
        REGROW_UNROLL
        for (int o = 0; o < Outputs; ++o) {
            const Bytes four = repeat_bytes(weights(o));
            REGROW_UNROLL
            for (int p = 0; p < Count; ++p) sums[o][p] = dot(sums[o][p], inputs[p], four);
        }
    };

    if constexpr (Kind == Form::dense) {
        const int64_t steps = ceil_div(matrix.inputs, 4);
        const int8_t* rows[Outputs];
        for (int o = 0; o < Outputs; ++o) rows[o] = matrix.bytes + min(first + o, matrix.outputs - 1) * steps * 4;
        for (int64_t i = 0; i < steps; ++i)
            step([&](int p) { return x.adjacent[i * N + p]; }, [&](int o) { return rows[o] + i * 4; });
    } else {
        const int64_t end = matrix.starts[first / Outputs + 1];
        for (int64_t i = matrix.starts[first / Outputs]; i < end; ++i) {
            const auto weights = [&](int o) { return matrix.bytes + (i * Outputs + o) * 4; };
            __builtin_prefetch(weights(0) + kStepsAhead * Outputs * 4);
            __builtin_prefetch(matrix.columns + (i + kStepsAhead) * (Kind == Form::squares ? 1 : 4));
            if constexpr (Kind == Form::squares) {
                const Bytes* const inputs = held(x.adjacent + size_t(matrix.columns[i]) * N);
                step([&](int p) { return inputs[p]; }, weights);
            } else if constexpr (N == 1 && kHasThinRows) {
                step([&](int) { return gather_thin(x.scattered, matrix.columns + 4 * i); }, weights);
            } else {
                Bytes features[4];
                REGROW_UNROLL
                for (int j = 0; j < 4; ++j) features[j] = x.scattered[held(size_t(matrix.columns[4 * i + j]))];
                step([&](int p) REGROW_INLINE_LAMBDA { return gather(features, p); }, weights);
            }
        }
    }

    REGROW_UNROLL
    for (int o = 0; o < Outputs; ++o) {
        const int64_t output = min(first + o, matrix.outputs - 1);
        const float scale = matrix.scales[output], bias = matrix.bias ? matrix.bias[output] : 0;
        REGROW_UNROLL
        for (int p = 0; p < Count; ++p) {
            const Vec product = __builtin_convertvector(sums[o][p], Vec) * (x.quantisers[First + p].scale * scale);
            put(y[First + p][o], product + bias, join);
        }
    }
}

// The same for floats, of which a dense matrix has one block for every four outputs. Its sizes are multiples of 4.
template <int Outputs, int First, int Count>
REGROW_INLINE void float_outputs(const Matrix& matrix, Panels x, int64_t first, Panels y, Join join) {
    Vec sums[Outputs][Count];
    REGROW_UNROLL
    for (int o = 0; o < Outputs; ++o) {
        REGROW_UNROLL
        for (int p = 0; p < Count; ++p) sums[o][p] = all(matrix.bias ? matrix.bias[first + o] : 0);
    }
    const int64_t down = Outputs == 1 ? 1 : matrix.block.outputs, across = Outputs == 1 ? 1 : matrix.block.inputs;
    const int64_t row = first / down;
    const Range blocks = matrix.starts ? Range{matrix.starts[row], matrix.starts[row + 1]} : Range{row, row + 1};
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const int64_t column = matrix.starts ? matrix.columns[block] * across : 0;
        const float* const weights = matrix.floats + (block * down + first % down) * across;
        for (int64_t i = 0; i < (Outputs == 1 ? 1 : min(across, matrix.inputs - column)); ++i) {
            Vec inputs[Count];
            REGROW_UNROLL
            for (int p = 0; p < Count; ++p) inputs[p] = held(x[First + p][column + i]);
            REGROW_UNROLL
            for (int o = 0; o < Outputs; ++o) {
                REGROW_UNROLL
                for (int p = 0; p < Count; ++p) sums[o][p] = fma(inputs[p], all(weights[o * across + i]), sums[o][p]);
            }
        }
    }
    REGROW_UNROLL
    for (int o = 0; o < Outputs; ++o) {
        REGROW_UNROLL
        for (int p = 0; p < Count; ++p) put(y[First + p][o], sums[o][p], join);
    }
}

template <Form Kind, int N>
__attribute__((noinline)) void int8_chunk(const Matrix matrix, const Input& x, Range outputs, Panels y, Join join) {
    constexpr int kOutputs = Kind == Form::singles ? 1 : 4;
    for (int64_t first = outputs.begin; first < outputs.end; first += kOutputs, y.data += kOutputs) {
        in_passes<N, kOutputs>([&](auto from, auto count) REGROW_INLINE_LAMBDA {
            int8_outputs<Kind, kOutputs, N, from, count>(matrix, x, first, y, join);
        });
    }
}

template <int Outputs, int N>
__attribute__((noinline)) void float_chunk(const Matrix matrix, Panels x, Range outputs, Panels y, Join join) {
    for (int64_t first = outputs.begin; first < outputs.end; first += Outputs, y.data += Outputs) {
        in_passes<N, Outputs>([&](auto from, auto count) REGROW_INLINE_LAMBDA {
            float_outputs<Outputs, from, count>(matrix, x, first, y, join);
        });
    }
}

void row_chunk(const Matrix& matrix, const Input& x, Range outputs, Vec* y, Join join) {
    for (int64_t first = outputs.begin; first < outputs.end; first += kWidth) {
        const Vec values = row_outputs(matrix, x.row, x.quantisers[0], first);
        for (int64_t i = 0; i < min(kWidth, outputs.end - first); ++i) put(*y++, all(values[i]), join);
    }
}

// One chunk of outputs, at which `y` starts.
void multiply_chunk(const Matrix& matrix, const Input& x, Range outputs, Panels y, Join join) {
    if (x.is_row_for(matrix)) return row_chunk(matrix, x, outputs, y[0], join);
    with_constant<1, 2, 3, 4>(x.floats.count, [&](auto n) {
        if (matrix.floats && matrix.block.outputs == 1) return float_chunk<1, n>(matrix, x.floats, outputs, y, join);
        if (matrix.floats) return float_chunk<4, n>(matrix, x.floats, outputs, y, join);
        with_constant<0, 1, 2, 3>(int(matrix.form),
                                  [&](auto form) { int8_chunk<Form(form.value), n>(matrix, x, outputs, y, join); });
    });
}

// Into how many parts the threads cut a product. A small one takes less time than waking them.
int parts_for(const Matrix& matrix, int threads) {
    const int64_t steps = matrix.starts ? matrix.starts[ceil_div(matrix.outputs, matrix.block.outputs)] : 0;
    const int64_t work = matrix.starts ? steps * matrix.block.outputs : matrix.outputs * matrix.inputs / 16;
    return max(1, min(min(threads, kMostParts), work / 4096));
}

// Call `run(part, outputs)` for each chunk of a matrix's outputs.
template <class Run>
void each_chunk(const Matrix& matrix, int threads, Run run) {
    const int parts = parts_for(matrix, threads);
    parallel_for(parts, threads, [&](int64_t part) {
        const Range chunks = share(ceil_div(matrix.outputs, kChunk), parts, part);
        for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk)
            run(part, Range{chunk * kChunk, min((chunk + 1) * kChunk, matrix.outputs)});
    });
}

void multiply(const Matrix& matrix, Input& x, Panels y, Join join, int threads) {
    x.prepare_for(matrix);
    each_chunk(matrix, threads,
               [&](int, Range outputs) { multiply_chunk(matrix, x, outputs, y.from_feature(outputs.begin), join); });
}

// Activate so many features in place, and add them to their panels' `extents`.
void activate(Activation activation, Panels y, int64_t features, Extent* extents) {
    with_constant<0, 1, 2, 3, 4>(int(activation), [&](auto kind) {
        for (int panel = 0; panel < y.count; ++panel) {
            Extent extent = extents[panel];
            Vec* const values = y[panel];
            for (int64_t i = 0; i < features; ++i) extent.add(values[i] = activated<Activation(kind.value)>(values[i]));
            extents[panel] = extent;
        }
    });
}

// y = activation(up x), or activation(gate x) * (up x). The next product needs its `extents`.
void expand(const Matrix* gate, const Matrix& up, Activation activation, Input& x, Panels y, Extent* extents,
            int threads) {
    Extent found[kMostParts][kTile];
    x.prepare_for(up);
    if (gate) x.prepare_for(*gate);
    each_chunk(up, threads, [&](int part, Range outputs) {
        const Panels chunk = y.from_feature(outputs.begin);
        if (gate) {
            Extent unused[kTile];
            multiply_chunk(*gate, x, outputs, chunk, Join::replace);
            activate(activation, chunk, outputs.size(), unused);
        }
        multiply_chunk(up, x, outputs, chunk, gate ? Join::multiply : Join::replace);
        activate(gate ? Activation::none : activation, chunk, outputs.size(), found[part]);
    });
    for (int panel = 0; panel < y.count; ++panel) {
        extents[panel] = found[0][panel];
        for (int part = 1; part < min(threads, kMostParts); ++part) extents[panel].add(found[part][panel]);
    }
}

// An int8 layer on its own, from rows to rows.
void linear(const Matrix& matrix, const float* x, int64_t rows, float* y, int threads) {
    const int64_t inputs = matrix.inputs, outputs = matrix.outputs;
    if (rows == 1 && (matrix.form == Form::dense || matrix.form == Form::singles)) {
        const Row row = in_scratch(Scratch::local, [&](Arena& arena) { return Row(arena, inputs); });
        const Quantiser quantiser = fill_row(row, x, inputs);
        return each_chunk(matrix, threads, [&](int, Range chunk) {
            for (int64_t first = chunk.begin; first < chunk.end; first += kWidth)
                store_up_to(y + first, row_outputs(matrix, row, quantiser, first), outputs - first);
        });
    }
    const Tiling tiling(rows, threads);
    tiling.each([&](Range tile) {
        Input input = in_scratch(Scratch::local, [&](Arena& arena) {
            Input made(arena, inputs);
            made.lone = false;
            return made.of(arena.take(inputs, tile.size()), inputs);
        });
        const auto first_row = [&](int panel) { return (tile.begin + panel) * kWidth; };
        for (int panel = 0; panel < tile.size(); ++panel) {
            const auto row = [&](int lane) { return x + (first_row(panel) + lane) * inputs; };
            read_rows(row, rows - first_row(panel), inputs, input.floats[panel]);
        }
        input.prepare_for(matrix);
        each_chunk(matrix, tiling.inner_threads, [&](int, Range chunk) {
            Vec sums[kTile * kChunk];
            const Panels panels{sums, kChunk, input.floats.count};
            multiply_chunk(matrix, input, chunk, panels, Join::replace);
            for (int panel = 0; panel < panels.count; ++panel) {
                const auto row = [&](int lane) { return y + (first_row(panel) + lane) * outputs + chunk.begin; };
                write_rows(row, rows - first_row(panel), chunk.size(), panels[panel]);
            }
        });
    });
}

}  // namespace
}  // namespace regrow::inference

// specdec.Linear: a norm, a matrix product on tensor cores, a bias, an activation, a gate and a residual.
//
// The weights take the 16-row side of `mma` and the tokens its 8-column side, so one token costs what 8 do.
//
// Every sum has one order. The inputs are cut into units of 64, and unit u belongs to slice u % 4. A slice is
// summed from zero, unit after unit, and then the four slices are added from first to last. A narrow pass
// gives each slice to warps of its own, to keep the whole card reading. A wide pass takes the slices one
// after another, and spends its warps on more rows and tokens. Both give the same bits.
#pragma once

#include <linear_output.cuh>
#include <weights.cuh>

constexpr int UNIT = 64, SLICES = 4;
constexpr int LEAD_STEPS = 5;  // the next kernel may start so many steps before this one's last

// The work of one block. backend/kernels/cuda/tiles.py chooses among these, and explains the fields.
template <int ROW_TILES_, int TOKEN_TILES_, int ROW_WARPS_, int TOKEN_WARPS_, bool SPLIT_, int DEPTH_,
          int STAGES_>
struct Tile {
    static constexpr int ROW_TILES = ROW_TILES_, TOKEN_TILES = TOKEN_TILES_;
    static constexpr int ROW_WARPS = ROW_WARPS_, TOKEN_WARPS = TOKEN_WARPS_;
    static constexpr int DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr bool SPLIT = SPLIT_;
};

// BLOCK inputs share a scale, if BITS is under 16. The grid is [tiles of tokens, tiles of rows].
template <typename Number, int BITS, int BLOCK, bool SCALES_INPUT, typename T>
struct Linear {
    using Arguments = LinearArguments;
    static constexpr int SLICE_WARPS = T::SPLIT ? SLICES : 1;
    static constexpr int WARPS = T::ROW_WARPS * T::TOKEN_WARPS * SLICE_WARPS, THREADS = WARPS * WARP;
    // A block with few sums leaves registers for a second, which may be the next kernel's.
    static constexpr int RESIDENT_BLOCKS =
        T::SPLIT && T::ROW_TILES * T::TOKEN_TILES <= 4 && WARPS <= 8 ? 2 : 1;
    static constexpr int ROWS = 16 * T::ROW_TILES * T::ROW_WARPS;
    static constexpr int TOKENS = 8 * T::TOKEN_TILES * T::TOKEN_WARPS;
    static constexpr int UNITS = SLICE_WARPS * T::DEPTH;  // of one step
    static constexpr int STRIDE = T::SPLIT ? 1 : SLICES;  // from one unit of a step to its next
    static constexpr int UNIT_BYTES = UNIT * BITS / 8, UNIT_PIECES = UNIT_BYTES / 16;
    static constexpr int SCALE_ROWS = BITS == 16 ? 4 : ROWS;  // Floats have none, but no array is empty.
    static constexpr int ROUND_UNITS = SLICES * T::DEPTH;     // of one step of each slice
    static_assert(T::SPLIT || !SCALES_INPUT, "the squares are summed in the order of the inputs");

    // What one step multiplies. Several stages are on their way from memory at once.
    struct Stage {
        alignas(128) Piece weights[ROWS][UNITS * UNIT_PIECES];
        Table<TOKENS, UNITS * 8> x;
        u32 scales[SCALE_ROWS][UNITS | 1];

        // As in a `Table`, but lanes read quantised weights a unit at a time, so whole units change places.
        DEVICE Piece &weight(int row, int piece) {
            constexpr int LINE = smaller(8, UNITS * UNIT_PIECES);
            return weights[row][piece ^ ((BITS == 16 ? row : row / (8 / LINE) * UNIT_PIECES) & (LINE - 1))];
        }
    };

    // This takes the stages' place at the end.
    struct Results {
        float sums[SLICE_WARPS][TOKENS][ROWS + 4];
        float token_scales[TOKENS];
    };

    struct Cursor {
        int step = 0, stage = 0;
        int unit = 0;   // the step's first
        int slice = 0;  // unless the tile is split
    };

    using Sums = float[T::ROW_TILES][T::TOKEN_TILES][4];
    using Squares = float[divide_up(TOKENS, WARPS)];
    using Factors = Piece[T::DEPTH];

    const Arguments &a;
    Stage *const stages = (Stage *)shared_memory();
    const int lane = thread_index() % WARP, warp = thread_index() / WARP;
    const int own_slice = T::SPLIT ? kept(warp % SLICES) : 0;
    const int own_rows = kept(warp / SLICE_WARPS % T::ROW_WARPS) * 16 * T::ROW_TILES;
    const int own_tokens = kept(warp / SLICE_WARPS / T::ROW_WARPS) * 8 * T::TOKEN_TILES;
    const int first_token = block_x() * TOKENS, tokens = smaller(TOKENS, a.tokens - first_token);
    const int outputs = a.gated ? ROWS / 2 : ROWS, first_output = block_y() * outputs;
    const int units = a.input_size / UNIT;
    const int rounds = divide_up(units, ROUND_UNITS);  // steps that one slice takes
    const int steps = T::SPLIT ? rounds : SLICES * rounds;

    // Where this thread's copies come from in the first step.
    const Share<THREADS, ROWS, UNITS * UNIT_PIECES> weight_sources{[this](int row, int piece) {
        return (weight_row(row) * units + piece / UNIT_PIECES * STRIDE) * UNIT_PIECES + piece % UNIT_PIECES;
    }};
    const Share<THREADS, SCALE_ROWS, UNITS> scale_sources{[this](int row, int) { return first_scale(row); }};
    const Share<THREADS, TOKENS, UNITS * 8> x_sources{[this](int token, int piece) {
        return ((first_token + token) * units + piece / 8 * STRIDE) * 8 + piece % 8;
    }};

    static DEVICE void run(const Arguments &arguments) { Linear{arguments}.compute(); }

    DEVICE void compute() const {
        // Weights do not depend on the kernel before, so they are asked for while it still runs.
        Cursor ahead;
        NO_UNROLL for (; ahead.step < T::STAGES - 1; advance(ahead)) copy_weights(ahead);
        if (SCALES_INPUT && block_y() == 0 && thread_index() == 0)
            prefetch(a.scaling.factors, 2 * a.input_size);
        Factors factors;
        if constexpr (SCALES_INPUT) load_factors(0, factors);
        wait_for_last_kernel();
        NO_UNROLL for (Cursor first; first.step < T::STAGES - 1; advance(first)) {
            copy_x(first);
            commit_copies();
        }

        Sums sums = {}, slice_sums = {};
        Squares squares = {};
        NO_UNROLL for (Cursor now; now.step < steps; advance(ahead)) {
            if (now.step == larger(0, steps - 1 - LEAD_STEPS)) let_next_kernel_start();
            wait_for_copies<T::STAGES - 2>();
            if constexpr (SCALES_INPUT) {
                scale_x(now, factors, squares);
                load_factors(now.step + 1, factors);
            }
            barrier();
            // A narrow pass must keep the memory busy, so it copies first. A wide one must keep the tensor
            // cores busy, so it copies while they work.
            constexpr int WEIGHTS_AT = T::SPLIT ? 0 : 1, X_AT = T::SPLIT ? 0 : T::DEPTH + 1;
            UNROLL for (int half = 0; half <= 2 * T::DEPTH; half++) {
                if (half == WEIGHTS_AT && (!T::SPLIT || ahead.step < steps)) copy_weights(ahead);
                if (half == X_AT && (!T::SPLIT || ahead.step < steps)) copy_x(ahead);
                if (half < 2 * T::DEPTH)
                    multiply(now, half / 2 * SLICE_WARPS + own_slice, half % 2, slice_sums);
            }
            commit_copies();
            const int slice = now.slice;
            advance(now);
            if (now.slice != slice) end_slice(slice_sums, sums);
        }

        wait_for_copies<0>();
        barrier();
        Results &results = *(Results *)stages;
        share_sums(T::SPLIT ? slice_sums : sums, squares, results);
        barrier();
        write_outputs(results);
    }

    DEVICE void advance(Cursor &cursor) const {
        cursor.step++;
        cursor.stage = cursor.stage + 1 == T::STAGES ? 0 : cursor.stage + 1;
        cursor.unit += ROUND_UNITS;
        if (!T::SPLIT && cursor.unit >= rounds * ROUND_UNITS) {
            cursor.slice++;
            cursor.unit = cursor.slice < SLICES ? cursor.slice : units;
        }
    }

    // The last step of a slice may lack units. Their places are filled with zeros.
    DEVICE bool has_unit(const Cursor &cursor, int place) const {
        return place * STRIDE < units - cursor.unit;
    }

    // The row of the weights for a row of the tile. A gated tile has its gates in its first half.
    DEVICE u32 weight_row(int row) const {
        const bool is_gated = row >= outputs;
        const int output = smaller(first_output + row - (is_gated ? outputs : 0), a.output_size - 1);
        return is_gated ? a.output_size + output : output;
    }

    // A unit has one scale or two, which then lie in one word. This is the index of its first.
    DEVICE u32 scale_index(u32 first_of_row, u32 unit) const {
        return first_of_row + (BLOCK < UNIT ? 2 * unit : unit / larger(1, BLOCK / UNIT));
    }
    DEVICE u32 first_scale(int row) const { return weight_row(row) * scale_index(0, units); }

    DEVICE void copy_weights(const Cursor &cursor) const {
        Stage &stage = stages[cursor.stage];
        const Piece *values = a.values + cursor.unit * UNIT_PIECES;
        weight_sources.for_each([&](int row, int piece, int turn, int part) {
            const Piece *from = values + weight_sources.numbers[turn][part];
            const bool is_real = has_unit(cursor, piece / UNIT_PIECES);
            if (T::SPLIT) copy_16_once(&stage.weight(row, piece), from, is_real);
            else copy_16(&stage.weight(row, piece), from, is_real);
        });
        if constexpr (BITS < 16) {
            scale_sources.for_each([&](int row, int place, int turn, int part) {
                const u32 index =
                    scale_index(scale_sources.numbers[turn][part], cursor.unit + place * STRIDE);
                copy_4(&stage.scales[row][place], a.scales + index / 2, has_unit(cursor, place));
            });
        }
    }

    DEVICE void copy_x(const Cursor &cursor) const {
        const Piece *x = a.x + cursor.unit * 8;
        x_sources.for_each([&](int token, int piece, int turn, int part) {
            if (T::SPLIT && token >= tokens) return;  // Its sums hold anything, and are never written.
            const bool is_real = has_unit(cursor, piece / 8) && token < tokens;
            copy_16(&stages[cursor.stage].x.at(token, piece), x + x_sources.numbers[turn][part], is_real);
        });
    }

    DEVICE void load_factors(int step, Factors &factors) const {
        UNROLL for (int depth = 0; depth < T::DEPTH; depth++) {
            factors[depth] =
                a.scaling.factors[smaller((step * T::DEPTH + depth) * WARP + lane, units * 8 - 1)];
        }
    }

    // Each thread scales the pieces that it has copied itself, so no barrier is needed first.
    DEVICE void scale_x(const Cursor &cursor, const Factors &factors, Squares &squares) const {
        x_sources.for_each([&](int token, int piece, int turn, int depth) {
            Piece &x = stages[cursor.stage].x.at(token, piece);
            if (token < tokens) x = scale_piece<Number>(a.scaling, x, factors[depth], squares[turn]);
        });
    }

    // A unit is multiplied in two halves, each with two `mma`s. Floats are loaded in the order that those
    // expect. Of quantised weights, lane 4 g + t takes inputs 16 t to 16 t + 15, which lie together and share
    // a scale. The product is the same, since x is loaded to match.

    DEVICE Piece load_x(Stage &stage, int token, int place, int half) const {
        if constexpr (BITS < 16) return stage.x.at(token + lane / 4, 8 * place + lane % 4 * 2 + half);
        Piece x;
        load_matrices(x.words, &stage.x.at(token + lane % 8, 8 * place + 4 * half + lane / 8));
        return x;
    }

    DEVICE void load_weights(const Cursor &cursor, int row, int place, int half, u32 (&weights)[2][4]) const {
        Stage &stage = stages[cursor.stage];
        if constexpr (BITS == 16) {
            UNROLL for (int k = 0; k < 2; k++) {
                const int piece = 8 * place + 4 * half + 2 * k + lane / 16;
                load_matrices(weights[k], &stage.weight(row + lane % 16, piece));
            }
        } else {
            struct alignas(2 * BITS) Codes {
                u32 words[BITS / 2];
            };
            UNROLL for (int lower = 0; lower < 2; lower++) {
                const int own = row + 8 * lower + lane / 4;
                const Codes codes = ((const Codes *)&stage.weight(own, place * UNIT_PIECES))[lane % 4];
                const u32 is_second = BLOCK < UNIT
                                          ? lane % 4 / 2
                                          : scale_index(first_scale(own), cursor.unit + place * STRIDE) % 2;
                const u32 scales = pick_bytes(stage.scales[own][place], 0, 0x1010 + 0x2222 * is_second);
                const Piece piece = expand_weights<Number, BITS>(codes.words + half * BITS / 4, scales);
                UNROLL for (int i = 0; i < 4; i++) weights[i / 2][i % 2 * 2 + lower] = piece.words[i];
            }
        }
    }

    DEVICE void multiply(const Cursor &cursor, int place, int half, Sums &sums) const {
        Piece x[T::TOKEN_TILES];
        UNROLL for (int j = 0; j < T::TOKEN_TILES; j++) {
            x[j] = load_x(stages[cursor.stage], own_tokens + 8 * j, place, half);
        }
        UNROLL for (int i = 0; i < T::ROW_TILES; i++) {
            u32 weights[2][4];
            load_weights(cursor, own_rows + 16 * i, place, half, weights);
            UNROLL for (int k = 0; k < 2; k++) {
                UNROLL for (int j = 0; j < T::TOKEN_TILES; j++) {
                    Number::mma(sums[i][j], weights[k], x[j].words[2 * k], x[j].words[2 * k + 1]);
                }
            }
        }
    }

    template <typename Visit>
    static DEVICE void for_each_sum(Visit visit) {
        UNROLL for (int i = 0; i < T::ROW_TILES; i++) {
            UNROLL for (int j = 0; j < T::TOKEN_TILES; j++) {
                UNROLL for (int k = 0; k < 4; k++) visit(i, j, k);
            }
        }
    }

    static DEVICE void end_slice(Sums &slice_sums, Sums &sums) {
        for_each_sum([&](int i, int j, int k) {
            sums[i][j][k] += slice_sums[i][j][k];
            slice_sums[i][j][k] = 0;
        });
    }

    DEVICE void share_sums(const Sums &sums, const Squares &squares, Results &results) const {
        for_each_sum([&](int i, int j, int k) {
            const int token = own_tokens + 8 * j + lane % 4 * 2 + k % 2;
            results.sums[own_slice][token][own_rows + 16 * i + k / 2 * 8 + lane / 4] = sums[i][j][k];
        });
        if constexpr (SCALES_INPUT) {
            UNROLL for (int turn = 0; turn < divide_up(TOKENS, WARPS); turn++) {
                const float scale = token_scale(a.scaling, squares[turn], a.input_size);
                if (lane == 0 && turn * WARPS + warp < TOKENS)
                    results.token_scales[turn * WARPS + warp] = scale;
            }
        } else if (thread_index() < tokens) {
            results.token_scales[thread_index()] =
                a.token_scales ? a.token_scales[first_token + thread_index()] : 1;
        }
    }

    static DEVICE float product_of(const Results &results, int token, int row) {
        float sum = 0;
        UNROLL for (int slice = 0; slice < SLICE_WARPS; slice++) sum += results.sums[slice][token][row];
        return sum * results.token_scales[token];
    }

    // A thread takes one output for several tokens. It asks for a batch of their residuals early.
    DEVICE void write_outputs(Results &results) const {
        static_assert(THREADS % ROWS == 0 && THREADS >= TOKENS, "");
        constexpr int BATCH = smaller(16, divide_up(TOKENS * ROWS, THREADS));
        const int row = thread_index() % outputs, output = first_output + row, stride = THREADS / outputs;
        if (output >= a.output_size) return;
        for (int first = thread_index() / outputs; first < tokens; first += BATCH * stride) {
            const auto index_of = [&](int token) {
                return (u64)(first_token + token) * a.output_size + output;
            };
            u16 residuals[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int token = first + i * stride;
                residuals[i] = a.residual && token < tokens ? a.residual[index_of(token)] : 0;
            }
            for (int token = first; token < smaller(tokens, first + BATCH * stride); token += stride) {
                const float gated_product = a.gated ? product_of(results, token, outputs + row) : 0;
                results.sums[0][token][row] = finish_output<Number>(
                    a, first_token + token, output, product_of(results, token, row), gated_product);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int token = first + i * stride;
                if (token < tokens)
                    store_output<Number>(a, index_of(token),
                                         results.sums[0][token][row] + Number::widen(residuals[i]));
            }
        }
    }
};

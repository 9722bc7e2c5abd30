// specdec.Linear: a norm, a matrix product on tensor cores, a bias, an activation, a gate and a residual.
//
// The weights take the 16-row side of `mma` and the tokens its 8-column side, so eight tokens cost what one does.
//
// Every sum has one order. The inputs are cut into units of 64, and unit u belongs to slice u % 4. A slice is
// summed from zero, unit after unit, and then the four slices are added from first to last. A narrow pass gives
// each slice to warps of its own, to keep the whole card reading. A wide pass takes the slices one after another,
// and spends its warps on more rows and tokens. Both give the same bits.
#pragma once

#include <linear_output.cuh>
#include <weights.cuh>

constexpr int UNIT = 64, SLICES = 4;

// The work of one block. backend/kernels/cuda/tiles.py chooses among these, and explains the fields.
template <int ROW_TILES_, int TOKEN_TILES_, int ROW_WARPS_, int TOKEN_WARPS_, bool SPLIT_, int DEPTH_,
          int STAGES_>
struct Tile {
    static constexpr int ROW_TILES = ROW_TILES_, TOKEN_TILES = TOKEN_TILES_;
    static constexpr int ROW_WARPS = ROW_WARPS_, TOKEN_WARPS = TOKEN_WARPS_;
    static constexpr int DEPTH = DEPTH_, STAGES = STAGES_;
    static constexpr bool SPLIT = SPLIT_;
};

// The grid is [tiles of tokens, tiles of rows].
template <typename Number, int BITS, bool SCALES_INPUT, typename T> struct Linear {
    using Arguments = LinearArguments;
    static constexpr int SLICE_WARPS = T::SPLIT ? SLICES : 1;
    static constexpr int WARPS = T::ROW_WARPS * T::TOKEN_WARPS * SLICE_WARPS, THREADS = WARPS * WARP;
    // A block with few sums leaves registers for a second, which may be the next kernel's.
    static constexpr int RESIDENT_BLOCKS = T::SPLIT && T::ROW_TILES * T::TOKEN_TILES <= 4 && WARPS <= 8 ? 2 : 1;
    static constexpr int ROWS = 16 * T::ROW_TILES * T::ROW_WARPS, TOKENS = 8 * T::TOKEN_TILES * T::TOKEN_WARPS;
    static constexpr int UNITS = SLICE_WARPS * T::DEPTH;  // of one step
    static constexpr int UNIT_BYTES = UNIT * BITS / 8;
    static_assert(T::SPLIT || !SCALES_INPUT, "the squares are summed in the order of the inputs");

    // Rows are padded, so that the lanes of one load meet different banks of shared memory.
    static constexpr int ROW_BYTES = UNITS * UNIT_BYTES;
    static constexpr int ROW_PITCH = ROW_BYTES + (BITS == 16 ? 16 : UNITS % 2 ? 0 : UNIT_BYTES);

    // What one step multiplies. Several stages are on their way from memory at once.
    struct alignas(16) Stage {
        u8 weights[ROWS][ROW_PITCH];
        Piece x[TOKENS][UNITS * 8 + 1];
        u32 scales[BITS == 16 ? 4 : ROWS][UNITS | 1];
    };

    // This takes the stages' place at the end.
    struct Results {
        float sums[SLICE_WARPS][TOKENS][ROWS + 4];
        float token_scales[TOKENS];
    };

    using Sums = float[T::ROW_TILES][T::TOKEN_TILES][4];
    using Squares = float[divide_up(TOKENS, WARPS)];
    using Factors = Piece[T::DEPTH];

    const Arguments &a;
    Stage *const stages = (Stage *)shared_memory();
    const int lane = thread_index() % WARP, warp = thread_index() / WARP;
    const int own_slice = warp % SLICE_WARPS;
    const int own_row = warp / SLICE_WARPS % T::ROW_WARPS * 16 * T::ROW_TILES + lane / 4;
    const int own_tokens = warp / SLICE_WARPS / T::ROW_WARPS * 8 * T::TOKEN_TILES;
    const int first_token = block_x() * TOKENS, tokens = smaller(TOKENS, a.tokens - first_token);
    const int outputs = a.gated ? ROWS / 2 : ROWS, first_output = block_y() * outputs;
    const int units = a.input_size / UNIT;
    const int rounds = divide_up(units, SLICES * T::DEPTH);  // steps that one slice takes
    const int steps = T::SPLIT ? rounds : SLICES * rounds;

    static DEVICE void run(const Arguments &arguments) { Linear{arguments}.compute(); }

    DEVICE void compute() const {
        // Weights do not depend on the kernel before, so they are asked for while it still runs.
        UNROLL for (int step = 0; step < T::STAGES - 1; step++) copy_weights(step, stages[step]);
        prefetch_weights();
        Factors factors;
        if constexpr (SCALES_INPUT) load_factors(0, factors);
        wait_for_last_kernel();
        UNROLL for (int step = 0; step < T::STAGES - 1; step++) {
            copy_x(step, stages[step]);
            commit_copies();
        }

        Sums sums = {}, slice_sums = {};
        Squares squares = {};
        int current = 0, vacant = T::STAGES - 1;
        for (int step = 0; step < steps; step++) {
            if (step == larger(0, steps - 1 - a.lead_steps)) let_next_kernel_start();
            wait_for_copies<T::STAGES - 2>();
            if constexpr (SCALES_INPUT) {
                scale_x(step, stages[current], factors, squares);
                load_factors(step + 1, factors);
            }
            barrier();
            copy_weights(step + T::STAGES - 1, stages[vacant]);
            copy_x(step + T::STAGES - 1, stages[vacant]);
            commit_copies();
            UNROLL for (int depth = 0; depth < T::DEPTH; depth++) {
                const int place = depth * SLICE_WARPS + own_slice, unit = unit_of(step, place);
                if (unit < units) multiply(stages[current], place, unit, slice_sums);
            }
            if (!T::SPLIT && (step + 1) % rounds == 0) end_slice(slice_sums, sums);
            vacant = current;
            current = current + 1 == T::STAGES ? 0 : current + 1;
        }

        barrier();
        Results &results = *(Results *)shared_memory();
        share_sums(T::SPLIT ? slice_sums : sums, squares, results);
        barrier();
        write_outputs(results);
    }

    // The unit at one place of a step's stage. It is `units` or more if that place stays empty.
    DEVICE int unit_of(int step, int place) const {
        if constexpr (T::SPLIT) return step * UNITS + place;
        else return step < steps ? step / rounds + SLICES * (step % rounds * T::DEPTH + place) : units;
    }

    // The row of the weights for a row of the tile. A gated tile has its gates first, and then what they gate.
    DEVICE int weight_row(int row) const {
        const bool is_gated = row >= outputs;
        const int output = smaller(first_output + row - (is_gated ? outputs : 0), a.output_size - 1);
        return is_gated ? a.output_size + output : output;
    }

    DEVICE const u8 *weights_of(int row) const { return a.values + (u64)weight_row(row) * units * UNIT_BYTES; }

    DEVICE u32 scale_index(int row, int input) const {
        return (u32)weight_row(row) * (a.input_size >> a.block_shift) + (input >> a.block_shift);
    }

    DEVICE void copy_weights(int step, Stage &stage) const {
        constexpr int PIECES = UNIT_BYTES / 16;
        share_out<THREADS, ROWS, UNITS * PIECES>([&](int row, int piece, int, int) {
            const int unit = unit_of(step, piece / PIECES);
            if (unit >= units) return;
            const u8 *from = weights_of(row) + unit * UNIT_BYTES + piece % PIECES * 16;
            if (T::SPLIT && blocks_in_x() == 1) copy_16_once(&stage.weights[row][16 * piece], from);
            else copy_16(&stage.weights[row][16 * piece], from);
        });
        // A unit has one scale or two, which then lie in one word.
        if constexpr (BITS < 16) {
            share_out<THREADS, ROWS, UNITS>([&](int row, int place, int, int) {
                const int unit = unit_of(step, place);
                if (unit < units) copy_4(&stage.scales[row][place], a.scales + scale_index(row, unit * UNIT) / 2);
            });
        }
    }

    // The stages hold too little to keep the memory busy between two kernels. The L2 cache holds more.
    DEVICE void prefetch_weights() const {
        const int staged = (T::STAGES - 1) * ROW_BYTES;
        const int bytes = smaller(a.prefetch_bytes, units * UNIT_BYTES - staged);
        if (bytes > 0 && thread_index() < ROWS) prefetch(weights_of(thread_index()) + staged, bytes);
        if (SCALES_INPUT && block_y() == 0 && thread_index() == 0) prefetch(a.scaling.factors, 2 * a.input_size);
    }

    // A token that the pass lacks is not copied. Its sums hold anything, and are never written.
    DEVICE void copy_x(int step, Stage &stage) const {
        share_out<THREADS, TOKENS, UNITS * 8>([&](int token, int piece, int, int) {
            const int unit = unit_of(step, piece / 8);
            const u16 *from = a.x + (u64)(first_token + token) * a.input_size + unit * UNIT + piece % 8 * 8;
            if (unit < units && token < tokens) copy_16(&stage.x[token][piece], from);
        });
    }

    DEVICE void load_factors(int step, Factors &factors) const {
        UNROLL for (int depth = 0; depth < T::DEPTH; depth++) {
            factors[depth] = a.scaling.factors[smaller((step * T::DEPTH + depth) * WARP + lane, units * 8 - 1)];
        }
    }

    // Each thread scales the pieces that it has copied itself, so no barrier is needed first.
    DEVICE void scale_x(int step, Stage &stage, const Factors &factors, Squares &squares) const {
        share_out<THREADS, TOKENS, UNITS * 8>([&](int token, int piece, int turn, int depth) {
            Piece &x = stage.x[token][piece];
            if (unit_of(step, piece / 8) < units && token < tokens)
                x = scale_piece<Number>(a.scaling, x, factors[depth], squares[turn]);
        });
    }

    // Lane 4 g + t takes inputs 16 t to 16 t + 15 of a unit, in two halves. `mma` expects others there, but a
    // product is the same as long as weights and x agree, and these lie together in memory.
    DEVICE Piece load_weights(const Stage &stage, int row, int place, int unit, int half) const {
        const u8 *own = &stage.weights[row][place * UNIT_BYTES + lane % 4 * (UNIT_BYTES / 4)];
        if constexpr (BITS == 16) {
            return ((const Piece *)own)[half];
        } else {
            struct alignas(2 * BITS) Codes {
                u32 words[BITS / 2];
            };
            const Codes codes = *(const Codes *)own;
            const bool is_second = scale_index(row, unit * UNIT + lane % 4 * 16) % 2;
            const u32 scales = pick_bytes(stage.scales[row][place], 0, is_second ? 0x3232 : 0x1010);
            return expand_weights<Number, BITS>(codes.words + half * BITS / 4, scales);
        }
    }

    DEVICE void multiply(const Stage &stage, int place, int unit, Sums &sums) const {
        UNROLL for (int half = 0; half < 2; half++) {
            Piece x[T::TOKEN_TILES];
            UNROLL for (int j = 0; j < T::TOKEN_TILES; j++) {
                x[j] = stage.x[own_tokens + 8 * j + lane / 4][8 * place + lane % 4 * 2 + half];
            }
            UNROLL for (int i = 0; i < T::ROW_TILES; i++) {
                const Piece upper = load_weights(stage, own_row + 16 * i, place, unit, half);
                const Piece lower = load_weights(stage, own_row + 16 * i + 8, place, unit, half);
                UNROLL for (int k = 0; k < 4; k += 2) {
                    const u32 weights[4] = {upper.words[k], lower.words[k], upper.words[k + 1],
                                            lower.words[k + 1]};
                    UNROLL for (int j = 0; j < T::TOKEN_TILES; j++) {
                        Number::mma(sums[i][j], weights, x[j].words[k], x[j].words[k + 1]);
                    }
                }
            }
        }
    }

    template <typename Visit> static DEVICE void for_each_sum(Visit visit) {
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
            results.sums[own_slice][token][own_row + 16 * i + k / 2 * 8] = sums[i][j][k];
        });
        if constexpr (SCALES_INPUT) {
            UNROLL for (int turn = 0; turn < divide_up(TOKENS, WARPS); turn++) {
                const float scale = token_scale(a.scaling, squares[turn], a.input_size);
                if (lane == 0 && turn * WARPS + warp < TOKENS) results.token_scales[turn * WARPS + warp] = scale;
            }
        } else if (thread_index() < tokens) {
            results.token_scales[thread_index()] = a.token_scales ? a.token_scales[first_token + thread_index()] : 1;
        }
    }

    static DEVICE float product_of(const Results &results, int token, int row) {
        float sum = 0;
        UNROLL for (int slice = 0; slice < SLICE_WARPS; slice++) sum += results.sums[slice][token][row];
        return sum * results.token_scales[token];
    }

    // A thread takes one output for several tokens. It asks for a batch of residuals before it needs the first.
    DEVICE void write_outputs(Results &results) const {
        static_assert(THREADS % ROWS == 0 && THREADS >= TOKENS, "");
        constexpr int BATCH = smaller(16, divide_up(TOKENS * ROWS, THREADS));
        const int row = thread_index() % outputs, output = first_output + row, stride = THREADS / outputs;
        if (output >= a.output_size) return;
        for (int first = thread_index() / outputs; first < tokens; first += BATCH * stride) {
            const auto index_of = [&](int token) { return (u64)(first_token + token) * a.output_size + output; };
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
                    store_output<Number>(a, index_of(token), results.sums[0][token][row] + Number::widen(residuals[i]));
            }
        }
    }
};

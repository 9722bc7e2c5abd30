// What the operators ask of an instruction set. docs/kernel.md describes the layouts.
//
// One rule holds throughout: each result is a fixed sequence of IEEE operations on its own row's data. So the
// bits depend neither on the other rows of a pass, nor on the threads, nor on the instruction set.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t Size;
typedef _Float16 Half;

enum {
    PANEL = 32,          // outputs whose weights lie together, and positions whose keys do
    CHUNK = 64,          // inputs that are rotated together; activations are stored in runs of this length
    MAX_GROUP = 256,     // inputs that share a scale, at most
    MIN_GROUP = 32,      // and at least, in kept weights. Every other group is made of whole chunks
    BLOCK_ROWS = 64,     // rows that share one reading of the weights
    BLOCK_QUERIES = 32,  // queries that share one reading of the cache
    MAX_HEAD_SIZE = 512,
    MAX_DELTA_SIZE = 256,          // of a key or a value of the delta rule, or of Mamba-2
    MAX_DELTA_MATRIX = 128 * 256,  // of both multiplied: a thread keeps one on its stack
    MAX_EXPERTS = 1024,
    TOP_CANDIDATES = 64,
};

// How weights or a cache are stored. The value is the number of bits.
typedef enum { INT4 = 4, INT8 = 8, FLOAT16 = 16, FLOAT32 = 32 } Format;

typedef enum { NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU, RELU2, XIELU } Activation;

// slope * x + (x > 0 ? positive * x * x : negative * (exp(min(x, ceiling)) - 1 - x))
typedef struct {
    float positive, negative, slope, ceiling;
} Xielu;

typedef struct {
    const float *weight;  // NULL: no norm
    const float *bias;    // or NULL
    float epsilon;
    bool centred;  // LayerNorm subtracts the mean; RMSNorm does not
} Norm;

// A matrix of `panels * PANEL` outputs by `depth` inputs. Only the first four fields apply to floats.
// Codes with `zeros` are a checkpoint's own, which are called kept. Their inputs are not rotated.
typedef struct {
    Format format;
    Size panels, depth;
    const void *values;       // floats [panels, depth, PANEL], or codes [panels, depth * bits / 32, PANEL, 4]
    Size group;               // inputs that share a scale
    const Half *scales;       // [panels, depth / group, PANEL]
    const float *factors;     // [depth]: each input is multiplied by its factor before the rotation
    Size outlier_count;       // at most CHUNK
    const int32_t *outliers;  // the inputs that are multiplied in floats
    const Half *outlier_weights;  // [panels, outlier_count, PANEL]
    const uint8_t *zeros;         // like `scales`: the code that stands for zero. NULL: the middle code
    const int32_t *order;         // the input that each code meets, in kept weights. NULL: they are in order
} Weights;

// Up to BLOCK_ROWS rows of activations, ready to be multiplied.
typedef struct {
    Size rows;
    void *values;     // [depth / CHUNK, rows, CHUNK]: int8 for quantised weights, else floats
    float *steps;     // [depth / group, rows]: what one unit of `values` stands for
    int32_t *totals;  // [depth / group, rows]: the sum of each group's `values`
    float *outliers;  // [rows, CHUNK]
} Block;

// y = activation(norm(x) @ weights + bias) * scale + residual
typedef struct {
    Size rows, inputs, outputs;
    const float *x;  // [rows, inputs]
    Norm norm;
    Weights weights;
    const float *row_scales;  // [rows], or NULL: as if each row of x were multiplied by its own
    const float *bias;        // [panels * PANEL], or NULL
    Activation activation;
    Xielu xielu;
    bool gated;             // a panel's first half is activated, and multiplies its second half
    float alpha, limit;     // a limit clamps both halves, and gives gate * sigmoid(alpha * gate) * (up + 1)
    float scale;            // 0 for none
    const float *residual;  // [rows, outputs], or NULL
    float *y;               // [rows, outputs]
    Block *blocks;          // scratch: one for every BLOCK_ROWS rows
} Linear;

// How a token's logits choose its experts and weigh them.
typedef struct {
    Size experts, top_k;
    bool sigmoid;              // or else a softmax over all experts
    bool normalized;           // the chosen weights sum to 1
    const float *choice_bias;  // [experts], or NULL: added to the weights, but only to choose
    const float *factors;      // [experts], or NULL: multiplies the weights last
    Size groups;  // 0, or the experts lie in so many groups, and are chosen among the best `chosen_groups`
    Size chosen_groups;
    Size scored_by;    // a group's score is the sum of so many of its best experts
    bool sparsemixer;  // a weight is the expert's softmax among itself and the near ones below it
    float margin;      // near is (own - other) / max(own, |other|) <= margin, in logits
} Router;

typedef struct {
    int32_t expert;
    float weight;
    Size row;  // of the experts' results
} Pick;

// y = the weighted sum of each token's results * scale + residual
typedef struct {
    Size top_k, size;
    const Pick *picks;      // [tokens, top_k]
    const float *results;   // [tokens * top_k, size]
    float scale;            // 0 for none
    const float *residual;  // [tokens, size], or NULL
    float *y;               // [tokens, size]
} Mixture;

// y[row, head] = x[row, head] @ weights[head]
typedef struct {
    Size rows, heads, inputs, outputs;
    const float *x;  // [rows, heads, inputs]
    Format format;
    const void *weights;  // [heads, inputs, outputs]
    float *y;             // [rows, heads, outputs]
} HeadLinear;

// Causal grouped-query attention for a batch of sequences, each with its own number of new tokens.
//
// Latent attention has one key head, of which `head_size` is only the rotary part. The value, a latent
// vector, is also the rest of the key, and so is stored once. A row of `qkv` is then the rotary parts of the
// queries and of the key, and after those the latent parts of the queries, and the latent vector.
typedef struct {
    Size heads, kv_heads, head_size, capacity;
    Size latent_size;          // 0 for ordinary attention
    Size window;               // positions that a token sees, its own included; 0 for all
    Size chunk;                // a token sees only its own chunk of so many positions; 0 for no chunks
    bool bidirectional;        // a token also sees the later ones of its pass. Such a pass has no branches
    const int32_t *lookahead;  // [tokens], or NULL: how many later tokens of its trunk each one sees
    float scale;
    float softcap;       // 0 for none
    const float *sinks;  // [heads]: a score without a value in each head's softmax, or NULL
    Size rotary_pairs;
    const float *cos, *sin;  // [positions, rotary_pairs]
    const float *qkv;        // [tokens, (heads + 2 * kv_heads) * head_size]
    Format format;
    // In INT8, read `head_size` in these two as words of four bytes: those of codes, and one for the step.
    void *keys;    // [slots, kv_heads, capacity / PANEL, head_size, PANEL], padded to `capacity`
    void *values;  // [slots, kv_heads, capacity, value size]
    float *y;      // [tokens, heads * value size]
} Attention;

typedef struct {
    Size row;  // of `qkv` and `y`
    Size position;
    Size parent;  // the index of the earlier token of its sequence that it follows
} Token;

// One sequence's part of a pass is a tree: a trunk of `width` tokens from `start` on, and then branch tokens
// up to `count`. A token sees the cache and its own ancestors. Branch tokens share their positions with
// others, so their keys and values are stored in block 0, from `first_cell` on.
typedef struct {
    Size slot, start, width, count, first_cell;
    Token *tokens;
    // The block table: for each CHUNK positions of the text, which CHUNK positions of the slot hold them.
    // Without a table, the text lies in the slot in order.
    const int32_t *blocks;
} Sequence;

// A causal convolution along a run: each slot's last inputs and its new ones, end to end.
typedef struct {
    Size taps, channels;  // it reads the first `channels` of a row
    Size row_size, history_rows, tokens;
    const float *history, *x;    // [history_rows, row_size] and [tokens, row_size]
    const float *weight, *bias;  // [taps, channels] and [channels]
    const int32_t *run;          // each place names a row of `history`, or after those of `x`
    Size length;                 // of the run, without its padding
} Convolution;

static inline const float *row_at(const Convolution *c, Size place) {
    Size row = c->run[place], token = row - c->history_rows;
    return token < 0 ? c->history + row * c->row_size : c->x + token * c->row_size;
}

// The gated delta rule, whose row is query, key, value, z, b and a. Or Mamba-2, whose row is C as the query,
// B as the key, x as the value, z and dt. A head's matrix is [panels, key_size, PANEL].
typedef struct {
    Convolution convolution;
    Size slots, heads, key_heads, key_size, value_size;
    const float *a_log, *dt_bias;  // [heads]
    const float *skip;             // [heads]: Mamba-2's D, the share of the value that joins the output
    float min_step, max_step;      // the limits of Mamba-2's time step
    float *y, *gate;               // [tokens, heads, value_size]
} Recurrence;

// Takes one head's matrix through one place of the run.
typedef void RecurrentStep(const Recurrence *, Size head, Size place, const float *before, float *after);

// The steps, compiled for one instruction set. Each call is one thread's task.
typedef struct {
    void (*normalize)(const Norm *, const float *x, Size size, float *y);
    void (*prepare_row)(const Linear *, Size row);
    void (*multiply_panel)(const Linear *, Size block, Size panel);
    void (*store_head)(const Attention *, const Sequence *, Size kv_head);
    void (*attend)(const Attention *, const Sequence *, Size kv_head, Size first_query);
    void (*embed)(const Weights *, Size token, Size size, float *y);
    float (*reduce_logits)(const float *logits, Size size, float inverse_temperature, float *top,
                           int32_t *ids);
    void (*convolve)(const Convolution *, Size place, Size first, Size count, float *y);
    RecurrentStep *advance, *scan;  // the delta rule, and Mamba-2
    void (*sigmoid)(const float *x, Size count, float *y);
    void (*route)(const Router *, const float *logits, Pick *picks);
    void (*mix)(const Mixture *, Size token);
    void (*multiply_head)(const HeadLinear *, Size head, Size first_row);
} Variant;

// The variant of that name if this processor can run it, else NULL. For AMX this asks the operating
// system's permission, which changes the whole process and may be refused.
const Variant *find_variant(const char *name);

// The names of the variants that this processor can run, the default first and the reference last; then NULL.
const char *variant_name(int index);

// How far ahead of a stream of weights, keys or values its bytes are asked for.
enum { CACHE_LINE = 64, PREFETCH_DISTANCE = 4096 };

// Asks for a short array all at once, where reading it would wait for one line after another.
static inline void prefetch_bytes(const void *start, Size bytes) {
    for (Size i = 0; i < bytes; i += CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)start + i), 0, 2);
}

static inline Size smaller(Size a, Size b) { return a < b ? a : b; }
static inline Size larger(Size a, Size b) { return a > b ? a : b; }
static inline Size divide_up(Size a, Size b) { return (a + b - 1) / b; }
static inline Size padded_head_size(const Attention *a) { return divide_up(a->head_size, CHUNK) * CHUNK; }

// What the key, or the value, of one position takes in the cache.
static inline Size position_bytes(const Attention *a) {
    return a->format == INT8 ? padded_head_size(a) + (Size)sizeof(float) : a->head_size * a->format / 8;
}

static inline Size value_size(const Attention *a) { return a->latent_size ? a->latent_size : a->head_size; }

// The same for a value alone, which in latent attention is larger than a key.
static inline Size bytes_of_value(const Attention *a) {
    return a->latent_size ? a->latent_size * a->format / 8 : position_bytes(a);
}

// Of `qkv`.
static inline Size row_size(const Attention *a) {
    if (a->latent_size) return (a->heads + 1) * (a->head_size + a->latent_size);
    return (a->heads + 2 * a->kv_heads) * a->head_size;
}

static inline bool is_quantized(Format format) { return format <= INT8; }

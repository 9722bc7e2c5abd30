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
    BLOCK_ROWS = 64,     // rows that share one reading of the weights
    BLOCK_QUERIES = 32,  // queries that share one reading of the cache
    MAX_HEAD_SIZE = 512,
    TOP_CANDIDATES = 64,
};

// How weights or a cache are stored. The value is the number of bits.
typedef enum { INT4 = 4, INT8 = 8, FLOAT16 = 16, FLOAT32 = 32 } Format;

typedef enum { NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU } Activation;

typedef struct {
    const float *weight;  // NULL: no norm
    const float *bias;    // or NULL
    float epsilon;
    bool centred;  // LayerNorm subtracts the mean; RMSNorm does not
} Norm;

// A matrix of `panels * PANEL` outputs by `depth` inputs. Only the first four fields apply to floats.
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
} Weights;

// Up to BLOCK_ROWS rows of activations, ready to be multiplied.
typedef struct {
    Size rows;
    void *values;     // [depth / CHUNK, rows, CHUNK]: int8 for quantised weights, else floats
    float *steps;     // [depth / group, rows]: what one unit of `values` stands for
    int32_t *totals;  // [depth / group, rows]: the sum of each group's `values`
    float *outliers;  // [rows, CHUNK]
} Block;

// y = activation(norm(x) @ weights + bias) + residual
typedef struct {
    Size rows, inputs, outputs;
    const float *x;  // [rows, inputs]
    Norm norm;
    Weights weights;
    const float *bias;  // [panels * PANEL], or NULL
    Activation activation;
    bool gated;             // a panel's first half is activated, and multiplies its second half
    const float *residual;  // [rows, outputs], or NULL
    float *y;               // [rows, outputs]
    Block *blocks;          // scratch: one for every BLOCK_ROWS rows
} Linear;

// Causal grouped-query attention for a batch of sequences, each with its own number of new tokens.
typedef struct {
    Size heads, kv_heads, head_size, capacity;
    Size window;  // positions that a token sees, its own included; 0 for all
    float scale;
    float softcap;  // 0 for none
    Size rotary_pairs;
    const float *cos, *sin;  // [positions, rotary_pairs]
    const float *qkv;        // [tokens, (heads + 2 * kv_heads) * head_size]
    Format format;
    void *keys;    // [slots, kv_heads, capacity / PANEL, head_size, PANEL], padded to the size of `values`
    void *values;  // [slots, kv_heads, capacity, head_size]
    float *y;      // [tokens, heads * head_size]
} Attention;

typedef struct {
    Size row;  // of `qkv` and `y`
    Size position;
} Token;

// One sequence's part of a pass: `width` tokens from `start` on, and then alternatives up to `count`.
// An alternative stands in for the token at its position, but no other token sees it and it is not cached.
typedef struct {
    Size slot, start, width, count;
    Token *tokens;
} Sequence;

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
} Variant;

// The variant of that name if this processor can run it, else NULL.
const Variant *find_variant(const char *name);

// The names of the variants that this processor can run, the fastest first and the reference last; then NULL.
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
static inline bool is_quantized(Format format) { return format <= INT8; }

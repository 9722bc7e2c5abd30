// specdec.Attention: rotary positions, the cache's update and attention, for a batch of rows of any widths.
#include <stdlib.h>
#include <string.h>

#include "node.h"

// Only the built-in operators that stand in for this one read TOTAL_LENGTH. With a BLOCK_TABLE, the cache has
// one slot, whose blocks all sequences share. Without it, each sequence has a slot of its own.
// PARENTS makes trees of the sequences. It needs a BLOCK_TABLE, in which block 0 holds no text.
enum {
    QKV,
    KEYS,
    VALUES,
    LAST_POSITIONS,
    TOTAL_LENGTH,
    WIDTHS,
    SPREAD_INDEX,
    GATHER_INDEX,
    COS,
    SIN,
    SINKS,
    BLOCK_TABLE,
    PARENTS,
    LOOKAHEAD,
    INPUTS
};

typedef struct {
    const Variant *variant;
    Attention attention;
    Sequence *sequences;
    Size count;
    Size blocks;  // of queries, for each key head of the widest sequence
    Size branch_tokens;
} Job;

static void store(void *data, size_t task) {
    const Job *job = data;
    job->variant->store_head(&job->attention, &job->sequences[task % job->count], task / job->count);
}

static void attend(void *data, size_t task) {
    const Job *job = data;
    const Attention *a = &job->attention;
    Size pair = task / job->blocks, first_query = task % job->blocks * BLOCK_QUERIES;
    const Sequence *sequence = &job->sequences[pair % job->count];
    if (job->blocks == 1) store(data, pair);
    if (first_query < sequence->count * (a->heads / a->kv_heads))
        job->variant->attend(a, sequence, pair / job->count, first_query);
}

static const char *read_shapes(const Call *call, Attention *a) {
    const Tensor *in = call->inputs, *keys = &in[KEYS];
    bool is_latent = call->attributes.latent;
    REQUIRE(
        fits(keys, keys->type, SHAPE(FREE, FREE, FREE, FREE)) &&
            fits(&in[VALUES], keys->type,
                 SHAPE(keys->shape[0], keys->shape[1], keys->shape[2], is_latent ? FREE : keys->shape[3])),
        "the keys and values are no cache");
    a->kv_heads = keys->shape[1], a->capacity = keys->shape[2];
    a->latent_size = is_latent ? in[VALUES].shape[3] : 0;
    REQUIRE(!is_latent || (a->kv_heads == 1 && a->format != INT8), "a latent cache has one head, of floats");
    REQUIRE(a->heads > 0 && a->heads < INT32_MAX && a->heads % a->kv_heads == 0,
            "the heads do not fit the cache");
    REQUIRE(fits(&in[QKV], FLOAT, SHAPE(FREE, FREE)), "the projection does not fit the heads");
    // A cache in 8 bits is padded, so it does not tell the size of a head.
    a->head_size = a->format == INT8 ? in[QKV].shape[1] / (a->heads + 2 * a->kv_heads) : keys->shape[3];
    REQUIRE(larger(a->head_size, a->latent_size) <= MAX_HEAD_SIZE, "the heads are too large");
    REQUIRE(a->format != INT8 || position_bytes(a) == 4 * keys->shape[3], "the heads do not fit the cache");
    REQUIRE(a->window >= 0 && a->chunk >= 0, "the window is negative");
    REQUIRE(!a->sinks || fits(&in[SINKS], FLOAT, SHAPE(a->heads)), "the sinks do not fit the heads");
    REQUIRE(fits(&in[QKV], FLOAT, SHAPE(FREE, row_size(a))), "the projection does not fit the heads");
    if (a->cos) {
        REQUIRE(fits(&in[COS], FLOAT, SHAPE(FREE, FREE)) && fits(&in[SIN], FLOAT, 2, in[COS].shape) &&
                    2 * in[COS].shape[1] <= a->head_size,
                "the rotary tables do not fit the heads");
        a->rotary_pairs = in[COS].shape[1];
    }
    Size slots = keys->shape[0];
    if (in[BLOCK_TABLE].data) {
        REQUIRE(slots == 1 && fits(&in[BLOCK_TABLE], INT32, SHAPE(FREE, FREE)),
                "the block table does not fit the cache");
        slots = in[BLOCK_TABLE].shape[0];
    }
    REQUIRE(fits(&in[LAST_POSITIONS], INT32, SHAPE(slots)) && fits(&in[WIDTHS], INT32, SHAPE(slots)) &&
                fits(&in[SPREAD_INDEX], INT32, SHAPE(slots, FREE)),
            "the lengths do not fit the cache");
    REQUIRE(fits(&in[GATHER_INDEX], INT32, SHAPE(in[QKV].shape[0])), "the cells do not fit the tokens");
    REQUIRE(!in[PARENTS].data || (in[BLOCK_TABLE].data && fits(&in[PARENTS], INT32, SHAPE(in[QKV].shape[0]))),
            "the parents do not fit the tokens");
    REQUIRE(!in[LOOKAHEAD].data || fits(&in[LOOKAHEAD], INT32, SHAPE(in[QKV].shape[0])),
            "the lookahead does not fit the tokens");
    return NULL;
}

static const char *read_block_table(const Tensor *table, Size capacity, Sequence *sequence) {
    sequence->blocks = (const int32_t *)table->data + sequence->slot * table->shape[1];
    sequence->slot = 0;
    for (Size i = 0; i < divide_up(sequence->start + sequence->width, CHUNK); i++)
        REQUIRE(sequence->blocks[i] >= 0 && sequence->blocks[i] < capacity / CHUNK,
                "a block is out of range");
    return NULL;
}

// Lists a sequence's branch tokens. They come right after its trunk, up to the next token that has no parent.
static const char *read_branches(const Call *call, Job *job, Sequence *sequence, Size limit) {
    const int32_t *parents = call->inputs[PARENTS].data;
    Token *tokens = sequence->tokens;
    Size first = tokens[0].row;
    sequence->first_cell = job->branch_tokens;
    for (Size row = first + sequence->width; row < call->inputs[QKV].shape[0] && parents[row] >= 0; row++) {
        REQUIRE(!job->attention.bidirectional, "a bidirectional row has branches");
        REQUIRE(job->branch_tokens++ < CHUNK, "the branches do not fit a block");
        Size parent = parents[row] - first;
        REQUIRE(parent >= 0 && parent < sequence->count, "a parent is no earlier token of its row");
        REQUIRE(tokens[parent].position + 1 < limit, "a branch does not fit the cache");
        tokens[sequence->count++] = (Token){row, tokens[parent].position + 1, parent};
    }
    return NULL;
}

// Lists the slots that have tokens in this pass. Each token of a trunk names its cell in a batch of
// [slots, widest], and each cell names its token.
static const char *read_sequences(const Call *call, Job *job, Token *listed) {
    const Tensor *in = call->inputs;
    const Attention *a = &job->attention;
    const int32_t *last_positions = in[LAST_POSITIONS].data, *widths = in[WIDTHS].data;
    const int32_t *cells = in[GATHER_INDEX].data;
    Size tokens = in[QKV].shape[0], widest = in[SPREAD_INDEX].shape[1], total = 0;
    const Tensor *table = &in[BLOCK_TABLE];
    Size limit = table->data ? table->shape[1] * CHUNK : a->capacity / PANEL * PANEL;
    if (a->cos) limit = smaller(limit, in[COS].shape[0]);
    for (Size slot = 0; slot < in[WIDTHS].shape[0]; slot++) {
        Size width = widths[slot], end = (Size)last_positions[slot] + 1;
        if (!width) continue;
        REQUIRE(width > 0 && width <= widest && width <= end && end <= limit, "a row does not fit the cache");
        const int32_t *rows = (const int32_t *)in[SPREAD_INDEX].data + slot * widest;
        Sequence *sequence = &job->sequences[job->count++];
        *sequence = (Sequence){slot, end - width, width, 0, 0, listed + total, NULL};
        if (table->data) TRY(read_block_table(table, a->capacity, sequence));
        for (Size i = 0; i < width; i++) {
            REQUIRE(rows[i] >= 0 && rows[i] < tokens, "a token is out of range");
            REQUIRE(cells[rows[i]] == slot * widest + i, "a token and its cell do not name each other");
            sequence->tokens[sequence->count++] = (Token){rows[i], sequence->start + i, i - 1};
        }
        if (in[PARENTS].data) TRY(read_branches(call, job, sequence, limit));
        job->blocks =
            larger(job->blocks, divide_up(sequence->count * (a->heads / a->kv_heads), BLOCK_QUERIES));
        total += sequence->count;
    }
    REQUIRE(total == tokens, "the rows' widths do not add up to the tokens");
    return NULL;
}

// The runtime binds one buffer as both past and present. For any other caller, the past is copied.
static void *present(Call *call, size_t index, const Tensor *past, Size bytes) {
    void *cache = output(call, index, past->rank, past->shape);
    const int64_t *shape = past->shape;
    if (cache && cache != past->data) memcpy(cache, past->data, shape[0] * shape[1] * shape[2] * bytes);
    return cache;
}

static const char *run_job(Call *call, Job *job, Token *tokens) {
    const Tensor *in = call->inputs;
    Attention *a = &job->attention;
    TRY(read_sequences(call, job, tokens));
    a->y = output(call, 0, SHAPE(in[QKV].shape[0], a->heads * value_size(a)));
    a->keys = present(call, 1, &in[KEYS], position_bytes(a));
    a->values = present(call, 2, &in[VALUES], bytes_of_value(a));
    REQUIRE(a->y && a->keys && a->values, "an output is missing");

    // Where several tasks read a key head, it must be stored before any of them starts.
    if (job->blocks > 1) parallel(call, store, job->count * a->kv_heads, job);
    parallel(call, attend, job->count * a->kv_heads * job->blocks, job);
    return NULL;
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    Job job = {.variant = call->variant,
               .attention = {
                   .heads = call->attributes.heads,
                   .window = call->attributes.window,
                   .chunk = call->attributes.chunk,
                   .bidirectional = call->attributes.bidirectional,
                   .lookahead = in[LOOKAHEAD].data,
                   .sinks = in[SINKS].data,
                   .scale = call->attributes.scale,
                   .softcap = call->attributes.softcap,
                   .cos = in[COS].data,
                   .sin = in[SIN].data,
                   .qkv = in[QKV].data,
                   .format = in[KEYS].type == HALF    ? FLOAT16
                             : in[KEYS].type == INT32 ? INT8
                                                      : FLOAT32,
               }};
    TRY(read_shapes(call, &job.attention));
    job.sequences = malloc(in[WIDTHS].shape[0] * sizeof(Sequence));
    // Wrong parents can list a token both in a trunk and in a branch, which is refused only afterwards.
    Token *tokens = malloc((in[QKV].shape[0] + CHUNK) * sizeof(Token));
    const char *complaint = job.sequences && tokens ? run_job(call, &job, tokens) : "out of memory";
    free(tokens);
    free(job.sequences);
    return complaint;
}

#define ATTENTION(CACHE)                                                                                 \
    {"Attention",                                                                                        \
     COS,                                                                                                \
     INPUTS,                                                                                             \
     3,                                                                                                  \
     {FLOAT, CACHE, CACHE, INT32, INT32, INT32, INT32, INT32, FLOAT, FLOAT, FLOAT, INT32, INT32, INT32}, \
     {FLOAT, CACHE, CACHE},                                                                              \
     run}
const Operator half_attention_operator = ATTENTION(HALF), float_attention_operator = ATTENTION(FLOAT);
const Operator int8_attention_operator = ATTENTION(INT32);  // words of four codes

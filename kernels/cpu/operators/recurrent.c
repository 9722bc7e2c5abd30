// specdec.Convolve, DeltaNet and Mamba: the recurrent layers of hybrids. docs/bundle.md has the indices.
#include <string.h>

#include "node.h"

// Only the built-in operators that stand in for these read RUN_OFFSETS and RESULT_INDEX.
enum { X, HISTORY, WEIGHT, BIAS, HISTORY_INDEX, RUN_INDEX, RUN_OFFSETS, COMMON_INPUTS };
enum { TOKEN_INDEX = COMMON_INPUTS, CONVOLVE_INPUTS };
enum { MATRIX = COMMON_INPUTS, A_LOG, DT_BIAS, SETTLED, OPEN = SETTLED + 2, RESULT_INDEX = OPEN + 2, INPUTS };
enum { SKIP = INPUTS, STEP_LIMITS, MAMBA_INPUTS };

typedef struct {
    const int32_t *places, *offsets;  // slot b has places[offsets[b]] up to places[offsets[b + 1]]
} Stretches;

typedef struct {
    const Variant *variant;
    Recurrence rule;
    RecurrentStep *step;
    const int32_t *token_places;
    Stretches settled, open;
    float *matrices;
} Job;

static bool all_within(const Tensor *index, Size count, Size low, Size high) {
    const int32_t *values = index->data;
    for (Size i = 0; i < count; i++)
        if (values[i] < low || values[i] >= high) return false;
    return true;
}

static const char *read_convolution(const Call *call, Convolution *c) {
    const Tensor *in = call->inputs;
    REQUIRE(fits(&in[X], FLOAT, SHAPE(FREE, FREE)) &&
                fits(&in[HISTORY], FLOAT, SHAPE(FREE, FREE, in[X].shape[1])),
            "the history does not fit the inputs");
    REQUIRE(fits(&in[WEIGHT], FLOAT, SHAPE(FREE, FREE)) &&
                fits(&in[BIAS], FLOAT, SHAPE(in[WEIGHT].shape[1])) && in[WEIGHT].shape[1] <= in[X].shape[1],
            "the weights do not fit the inputs");
    *c = (Convolution){.taps = in[WEIGHT].shape[0],
                       .channels = in[WEIGHT].shape[1],
                       .row_size = in[X].shape[1],
                       .history_rows = in[HISTORY].shape[0] * in[HISTORY].shape[1],
                       .tokens = in[X].shape[0],
                       .history = in[HISTORY].data,
                       .x = in[X].data,
                       .weight = in[WEIGHT].data,
                       .bias = in[BIAS].data,
                       .run = in[RUN_INDEX].data};
    Size rows = c->history_rows + c->tokens;
    REQUIRE(fits(&in[RUN_INDEX], INT32, SHAPE(FREE)) &&
                all_within(&in[RUN_INDEX], in[RUN_INDEX].shape[0], 0, rows + 1),
            "the run names a row that does not exist");
    while (c->length < in[RUN_INDEX].shape[0] && c->run[c->length] < rows) c->length++;
    REQUIRE(fits(&in[HISTORY_INDEX], INT32, 2, in[HISTORY].shape), "the history's index does not fit it");
    const int32_t *sources = in[HISTORY_INDEX].data;
    for (Size row = 0; row < c->history_rows; row++)
        REQUIRE(sources[row] == row || (sources[row] >= c->history_rows && sources[row] < rows),
                "a row of the history neither stays nor comes from a token");
    return NULL;
}

// The runtime binds one buffer as both past and present. For any other caller, the past is copied.
static float *present(Call *call, size_t index, const Tensor *past) {
    float *buffer = output(call, index, past->rank, past->shape);
    size_t bytes = sizeof(float);
    for (size_t i = 0; i < past->rank; i++) bytes *= past->shape[i];
    if (buffer && buffer != past->data) memcpy(buffer, past->data, bytes);
    return buffer;
}

// This comes last, since it writes over rows that the pass has read.
static const char *store_history(Call *call, size_t index, const Convolution *c) {
    float *history = present(call, index, &call->inputs[HISTORY]);
    REQUIRE(history, "an output is missing");
    const int32_t *sources = call->inputs[HISTORY_INDEX].data;
    for (Size row = 0; row < c->history_rows; row++)
        if (sources[row] != row)
            memcpy(history + row * c->row_size, c->x + (sources[row] - c->history_rows) * c->row_size,
                   c->row_size * sizeof(float));
    return NULL;
}

static void convolve_token(void *data, size_t token) {
    const Job *job = data;
    const Convolution *c = &job->rule.convolution;
    job->variant->convolve(c, job->token_places[token], 0, c->channels, job->rule.y + token * c->channels);
}

static const char *run_convolve(Call *call) {
    const Tensor *places = &call->inputs[TOKEN_INDEX];
    Job job = {.variant = call->variant, .token_places = places->data};
    Convolution *c = &job.rule.convolution;
    TRY(read_convolution(call, c));
    REQUIRE(fits(places, INT32, SHAPE(c->tokens)) && all_within(places, c->tokens, c->taps - 1, c->length),
            "a token lies outside the run");
    REQUIRE(job.rule.y = output(call, 0, SHAPE(c->tokens, c->channels)), "an output is missing");
    parallel_if_large(call, convolve_token, c->tokens, &job, c->tokens * c->channels);
    return store_history(call, 1, c);
}

// From two inputs in a row: the places, and each slot's offset among them.
static const char *read_stretches(const Call *call, size_t first, Size taps, Stretches *stretches) {
    const Tensor *places = &call->inputs[first], *offsets = places + 1;
    Size slots = call->inputs[HISTORY].shape[0];
    REQUIRE(fits(places, INT32, SHAPE(FREE)) &&
                all_within(places, places->shape[0], taps - 1, call->inputs[RUN_INDEX].shape[0]),
            "a position lies outside the run");
    REQUIRE(fits(offsets, INT32, SHAPE(slots + 1)) && all_within(offsets, slots + 1, 0, places->shape[0] + 1),
            "the offsets do not fit the positions");
    *stretches = (Stretches){places->data, offsets->data};
    return NULL;
}

// The settled positions change the head's matrix, and the open ones a copy. Padding lies past the run's end.
static void advance_head(void *data, size_t task) {
    const Job *job = data;
    const Recurrence *d = &job->rule;
    Size slots = d->slots, slot = task % slots,
         head = task / slots;  // idle slots are spread over the threads
    _Alignas(CACHE_LINE) float copy[MAX_DELTA_MATRIX];
    float *matrix = job->matrices + (slot * d->heads + head) * d->key_size * d->value_size;
    for (int open = 0; open < 2; open++) {
        const Stretches *stretches = open ? &job->open : &job->settled;
        for (Size i = stretches->offsets[slot]; i < stretches->offsets[slot + 1]; i++) {
            if (stretches->places[i] >= d->convolution.length) break;
            float *next = open ? copy : matrix;
            job->step(d, head, stretches->places[i], matrix, next);
            matrix = next;
        }
    }
}

// A row ends with `rates` numbers for each head.
static const char *read_recurrence(const Call *call, Size rates, Job *job) {
    const Tensor *in = call->inputs, *matrix = &in[MATRIX];
    Recurrence *d = &job->rule;
    d->a_log = in[A_LOG].data;
    d->dt_bias = in[DT_BIAS].data;
    Convolution *c = &d->convolution;
    TRY(read_convolution(call, c));
    d->slots = in[HISTORY].shape[0];
    REQUIRE(fits(matrix, FLOAT, SHAPE(d->slots, FREE, FREE, FREE)), "the matrices do not fit the history");
    d->heads = matrix->shape[1], d->value_size = matrix->shape[2], d->key_size = matrix->shape[3];
    REQUIRE(larger(d->key_size, d->value_size) <= MAX_DELTA_SIZE &&
                d->key_size * d->value_size <= MAX_DELTA_MATRIX,
            "the heads are too large");
    Size values = d->heads * d->value_size;
    d->key_heads = (c->channels - values) / (2 * d->key_size);
    REQUIRE(d->key_heads > 0 && d->heads % d->key_heads == 0 &&
                c->channels == 2 * d->key_heads * d->key_size + values &&
                c->row_size == c->channels + values + rates * d->heads,
            "the projection does not fit the heads");
    REQUIRE(fits(&in[A_LOG], FLOAT, SHAPE(d->heads)) && fits(&in[DT_BIAS], FLOAT, SHAPE(d->heads)),
            "the decay does not fit the heads");
    TRY(read_stretches(call, SETTLED, c->taps, &job->settled));
    return read_stretches(call, OPEN, c->taps, &job->open);
}

static const char *run_recurrence(Call *call, Job *job) {
    Recurrence *d = &job->rule;
    const Convolution *c = &d->convolution;
    Size values = d->heads * d->value_size;
    d->y = output(call, 0, SHAPE(c->tokens * d->heads, d->value_size));
    d->gate = output(call, 1, SHAPE(c->tokens * d->heads, d->value_size));
    job->matrices = present(call, 3, &call->inputs[MATRIX]);
    REQUIRE(d->y && d->gate && job->matrices, "an output is missing");
    for (Size i = 0; i < c->tokens * values; i++) d->y[i] = d->gate[i] = 0;  // padding is in no stretch
    parallel(call, advance_head, d->slots * d->heads, job);
    return store_history(call, 2, c);
}

static const char *run_delta_net(Call *call) {
    Job job = {.step = call->variant->advance};
    TRY(read_recurrence(call, 2, &job));
    return run_recurrence(call, &job);
}

static const char *run_mamba(Call *call) {
    const Tensor *in = call->inputs;
    Job job = {.step = call->variant->scan};
    TRY(read_recurrence(call, 1, &job));
    REQUIRE(fits(&in[SKIP], FLOAT, SHAPE(job.rule.heads)), "the skip weights do not fit the heads");
    REQUIRE(fits(&in[STEP_LIMITS], FLOAT, SHAPE(2)), "the time step does not have two limits");
    const float *limits = in[STEP_LIMITS].data;
    job.rule.skip = in[SKIP].data;
    job.rule.min_step = limits[0];
    job.rule.max_step = limits[1];
    return run_recurrence(call, &job);
}

#define COMMON_TYPES FLOAT, FLOAT, FLOAT, FLOAT, INT32, INT32, INT32
#define RECURRENCE_TYPES COMMON_TYPES, FLOAT, FLOAT, FLOAT, INT32, INT32, INT32, INT32, INT32
const Operator convolve_operator = {
    "Convolve", CONVOLVE_INPUTS, CONVOLVE_INPUTS, 2, {COMMON_TYPES, INT32}, {FLOAT, FLOAT}, run_convolve};
const Operator delta_net_operator = {
    "DeltaNet", INPUTS, INPUTS, 4, {RECURRENCE_TYPES}, {FLOAT, FLOAT, FLOAT, FLOAT}, run_delta_net};
const Operator mamba_operator = {
    "Mamba",  MAMBA_INPUTS, MAMBA_INPUTS, 4, {RECURRENCE_TYPES, FLOAT, FLOAT}, {FLOAT, FLOAT, FLOAT, FLOAT},
    run_mamba};

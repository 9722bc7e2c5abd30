// specdec.Experts: a norm, a mixture of experts and a residual in one node.
//
// Tokens are sorted by the experts that they chose, so an expert's weights are read once for all of them. The
// panels of all experts make one list of tasks: threads meet once for each projection, not for each expert.
#include <stdatomic.h>
#include <stdlib.h>

#include "node.h"

enum {
    X,
    LOGITS,
    UP,
    DOWN = UP + 5,
    UP_BIAS = DOWN + 5,
    DOWN_BIAS,
    CHOICE_BIAS,
    FACTORS,
    NORM,
    RESIDUAL = NORM + 2,
    UP_ZEROS,
    DOWN_ZEROS,
    INPUTS
};

// Up to BLOCK_ROWS tokens that chose one expert.
typedef struct {
    _Alignas(CACHE_LINE) atomic_int panels_left;  // of the up projection
    Size first_row;
    Linear up, down;
    Block up_block, down_block;
} Batch;

// A row is one token's visit to one expert. Rows are in the order of their experts.
typedef struct {
    const Variant *variant;
    const Tensor *inputs;
    bool weighs_input;
    Router router;
    Linear all_up;    // every token and every expert's panels; it is prepared, but never multiplied
    Linear up, down;  // what each batch starts from
    Mixture mixture;
    Pick *picks;     // [tokens, top_k]
    Size *tokens;    // [rows]
    float *weights;  // [rows]
    float *inner, *results;
    char *up_scratch, *down_scratch;
    Batch *batches;
    Size batch_count;
} Job;

// All experts condition their input alike, so a token is prepared once.
static void prepare(void *data, size_t token) {
    const Job *job = data;
    const float *logits = (const float *)job->inputs[LOGITS].data + token * job->router.experts;
    job->variant->route(&job->router, logits, job->picks + token * job->router.top_k);
    job->variant->prepare_row(&job->all_up, token);
}

static void gather(void *data, size_t index) {
    const Job *job = data;
    const Batch *batch = &job->batches[index];
    for (Size row = 0; row < batch->up.rows; row++) {
        Size token = job->tokens[batch->first_row + row];
        copy_row(&job->up.weights, &job->all_up.blocks[token / BLOCK_ROWS], token % BLOCK_ROWS,
                 &batch->up_block, row);
    }
}

// The thread that ends a batch's last panel prepares its down projection, while the others go on reading.
static void multiply_up(void *data, size_t task) {
    const Job *job = data;
    Size panels = job->up.weights.panels;
    Batch *batch = &job->batches[task / panels];
    job->variant->multiply_panel(&batch->up, 0, task % panels);
    if (atomic_fetch_sub_explicit(&batch->panels_left, 1, memory_order_acq_rel) == 1)
        for (Size row = 0; row < batch->down.rows; row++) job->variant->prepare_row(&batch->down, row);
}

static void multiply_down(void *data, size_t task) {
    const Job *job = data;
    Size panels = job->down.weights.panels;
    job->variant->multiply_panel(&job->batches[task / panels].down, 0, task % panels);
}

static void mix(void *data, size_t token) {
    const Job *job = data;
    job->variant->mix(&job->mixture, token);
}

// One expert's down projection. Each of its five arrays, and its zero points, have the experts as its first
// axis.
static const char *read_down(const Job *job, Size expert, Weights *weights) {
    Tensor own[6];
    for (int i = 0; i < 6; i++) {
        const Tensor *all = &job->inputs[i < 5 ? DOWN + i : DOWN_ZEROS];
        own[i] = *all;
        if (!all->data) continue;
        REQUIRE(all->rank > 1 && all->shape[0] == job->router.experts, "the weights do not fit the experts");
        Size bytes = all->type == FLOAT || all->type == INT32 ? 4 : all->type == HALF ? 2 : 1;
        for (size_t axis = 1; axis < all->rank; axis++) bytes *= all->shape[axis];
        own[i] = (Tensor){(char *)all->data + expert * bytes, all->type, all->rank - 1, all->shape + 1};
    }
    return read_weights(own, &own[5], job->down.inputs, weights);
}

static const char *add_batch(Job *job, Size expert, Size first_row, Size rows) {
    Batch *batch = &job->batches[job->batch_count++];
    Linear *up = &batch->up, *down = &batch->down;
    *up = job->up, *down = job->down;
    TRY(read_down(job, expert, &down->weights));

    Weights *w = &up->weights;
    Size skipped = expert * w->panels * PANEL;
    w->values = (const char *)w->values + skipped * w->depth * w->format / 8;
    if (w->scales) w->scales += skipped * (w->depth / w->group);
    if (w->zeros) w->zeros += skipped * (w->depth / w->group);
    if (w->outlier_weights) w->outlier_weights += skipped * w->outlier_count;
    if (up->bias) up->bias += skipped;
    if (down->bias) down->bias += expert * down->weights.panels * PANEL;

    atomic_init(&batch->panels_left, (int)w->panels);
    batch->first_row = first_row, up->rows = down->rows = rows;
    batch->up_block = block_at(w, job->up_scratch, first_row, rows);
    batch->down_block = block_at(&down->weights, job->down_scratch, first_row, rows);
    up->blocks = &batch->up_block, down->blocks = &batch->down_block;
    up->row_scales = job->weighs_input ? job->weights + first_row : NULL;
    down->x = up->y = job->inner + first_row * up->outputs;
    down->y = job->results + first_row * down->outputs;
    return NULL;
}

// A counting sort of the picks by expert.
static const char *sort_into_batches(Job *job, Size rows) {
    Size next[MAX_EXPERTS];
    for (Size expert = 0; expert < job->router.experts; expert++) next[expert] = 0;
    for (Size i = 0; i < rows; i++) next[job->picks[i].expert]++;
    for (Size expert = 0, start = 0; expert < job->router.experts; expert++) {
        Size end = start + next[expert];
        next[expert] = start;
        for (Size left = divide_up(end - start, BLOCK_ROWS); left; left--) {  // in even parts
            Size count = (end - start) / left;
            TRY(add_batch(job, expert, start, count));
            start += count;
        }
    }
    for (Size i = 0; i < rows; i++) {
        Pick *pick = &job->picks[i];
        pick->row = next[pick->expert]++;
        job->tokens[pick->row] = i / job->router.top_k, job->weights[pick->row] = pick->weight;
        if (job->weighs_input) pick->weight = 1;
    }
    return NULL;
}

static const char *read_router(const Call *call, Router *router) {
    const Tensor *in = call->inputs;
    REQUIRE(fits(&in[LOGITS], FLOAT, SHAPE(in[X].shape[0], FREE)), "the logits do not fit the tokens");
    const Attributes *a = &call->attributes;
    *router = (Router){.experts = in[LOGITS].shape[1],
                       .top_k = a->top_k,
                       .sigmoid = a->sigmoid,
                       .normalized = a->normalized,
                       .choice_bias = in[CHOICE_BIAS].data,
                       .factors = in[FACTORS].data,
                       .groups = a->groups,
                       .chosen_groups = a->chosen_groups,
                       .scored_by = a->scored_by,
                       .sparsemixer = a->sparsemixer,
                       .margin = a->margin};
    REQUIRE(router->experts <= MAX_EXPERTS, "there are too many experts");
    REQUIRE(router->top_k > 0 && router->top_k <= router->experts, "top_k does not fit the experts");
    if (a->groups) {
        REQUIRE(a->groups > 0 && router->experts % a->groups == 0, "the groups do not fit the experts");
        Size size = router->experts / a->groups;
        REQUIRE(a->chosen_groups > 0 && a->chosen_groups <= a->groups &&
                    a->chosen_groups * size >= a->top_k && a->scored_by > 0 && a->scored_by <= size,
                "the choice of groups does not fit the experts");
    }
    for (int i = CHOICE_BIAS; i <= FACTORS; i++)
        REQUIRE(!in[i].data || fits(&in[i], FLOAT, SHAPE(router->experts)),
                "the router's bias or factors do not fit the experts");
    return NULL;
}

static const char *read_projections(const Call *call, Job *job) {
    const Tensor *in = call->inputs;
    const Attributes *a = &call->attributes;
    Size experts = job->router.experts, size = in[X].shape[1];
    Linear *all = &job->all_up, *up = &job->up, *down = &job->down;
    *all = (Linear){.rows = in[X].shape[0], .inputs = size, .x = in[X].data};
    TRY(read_weights(&in[UP], &in[UP_ZEROS], size, &all->weights));
    TRY(read_norm(call, &in[NORM], size, &all->norm));
    REQUIRE(a->inner_size > 0 && a->inner_size < INT32_MAX &&
                all->weights.panels == experts * divide_up(a->inner_size, a->ungated ? PANEL : PANEL / 2),
            "the up projections do not fit the experts");
    *up = (Linear){.inputs = size,
                   .outputs = a->inner_size,
                   .weights = all->weights,
                   .bias = in[UP_BIAS].data,
                   .activation = a->activation,
                   .gated = !a->ungated,
                   .alpha = a->alpha,
                   .limit = a->limit};
    up->weights.panels /= experts;
    *down = (Linear){.inputs = a->inner_size, .outputs = size, .bias = in[DOWN_BIAS].data};
    TRY(read_down(job, 0, &down->weights));
    REQUIRE(down->weights.panels == divide_up(size, PANEL), "the down projections do not fit the outputs");
    REQUIRE((!up->bias || fits(&in[UP_BIAS], FLOAT, SHAPE(experts, up->weights.panels * PANEL))) &&
                (!down->bias || fits(&in[DOWN_BIAS], FLOAT, SHAPE(experts, down->weights.panels * PANEL))),
            "a bias does not fit the weights");
    return NULL;
}

// All the job's arrays in one allocation, which is returned.
static void *allocate(Job *job, Size tokens, Size rows) {
    enum { BATCHES, BLOCKS, PICKS, TOKENS, WEIGHTS, PREPARED, UPS, DOWNS, INNER, RESULTS, ARRAYS };
    const Weights *up = &job->up.weights;
    const Size bytes[ARRAYS] = {
        [BATCHES] = (smaller(rows, job->router.experts) + rows / BLOCK_ROWS) * sizeof(Batch),
        [BLOCKS] = divide_up(tokens, BLOCK_ROWS) * sizeof(Block),
        [PICKS] = rows * sizeof(Pick),
        [TOKENS] = rows * sizeof(Size),
        [WEIGHTS] = rows * sizeof(float),
        [PREPARED] = tokens * row_bytes(up),
        [UPS] = rows * row_bytes(up),
        [DOWNS] = rows * row_bytes(&job->down.weights),
        [INNER] = rows * job->up.outputs * sizeof(float),
        [RESULTS] = rows * job->down.outputs * sizeof(float),
    };
    Size total = CACHE_LINE;
    for (int i = 0; i < ARRAYS; i++) total += whole_lines(bytes[i]);
    char *memory = malloc(total);
    if (!memory) return NULL;
    void *at[ARRAYS] = {next_line(memory)};
    for (int i = 1; i < ARRAYS; i++) at[i] = (char *)at[i - 1] + whole_lines(bytes[i - 1]);

    job->batches = at[BATCHES], job->all_up.blocks = at[BLOCKS];
    job->mixture.picks = job->picks = at[PICKS];
    job->tokens = at[TOKENS], job->weights = at[WEIGHTS];
    job->up_scratch = at[UPS], job->down_scratch = at[DOWNS];
    job->inner = at[INNER], job->mixture.results = job->results = at[RESULTS];
    for (Size i = 0; i < tokens; i += BLOCK_ROWS)
        job->all_up.blocks[i / BLOCK_ROWS] = block_at(up, at[PREPARED], i, smaller(BLOCK_ROWS, tokens - i));
    return memory;
}

static const char *run_job(Call *call, Job *job, Size tokens, Size rows) {
    Size size = job->mixture.size;
    parallel_if_large(call, prepare, tokens, job, tokens * size);
    REQUIRE(!call->status, "the tokens were not routed");
    TRY(sort_into_batches(job, rows));
    parallel_if_large(call, gather, job->batch_count, job, rows * size / 16);  // a copy is that much faster
    parallel(call, multiply_up, job->batch_count * job->up.weights.panels, job);
    parallel(call, multiply_down, job->batch_count * job->down.weights.panels, job);
    parallel_if_large(call, mix, tokens, job, rows * size);
    return NULL;
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    REQUIRE(fits(&in[X], FLOAT, SHAPE(FREE, FREE)), "x is no matrix");
    Job job = {.variant = call->variant, .inputs = in, .weighs_input = call->attributes.weighs_input};
    TRY(read_router(call, &job.router));
    TRY(read_projections(call, &job));
    REQUIRE(!in[RESIDUAL].data || fits(&in[RESIDUAL], FLOAT, 2, in[X].shape),
            "the residual does not fit the output");
    job.mixture = (Mixture){.top_k = job.router.top_k,
                            .size = in[X].shape[1],
                            .scale = call->attributes.scale,
                            .residual = in[RESIDUAL].data};
    REQUIRE(job.mixture.y = output(call, 0, 2, in[X].shape), "there is no output");

    Size tokens = in[X].shape[0], rows = tokens * job.router.top_k;
    void *memory = allocate(&job, tokens, rows);
    const char *complaint = memory ? run_job(call, &job, tokens, rows) : "out of memory";
    free(memory);
    return complaint;
}

#define MATRIX ANY, HALF, FLOAT, INT32, HALF
const Operator experts_operator = {
    "Experts",
    UP + 1,
    INPUTS,
    1,
    {FLOAT, FLOAT, MATRIX, MATRIX, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, FLOAT, UINT8, UINT8},
    {FLOAT},
    run};

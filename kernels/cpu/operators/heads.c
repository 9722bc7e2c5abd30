// specdec.HeadLinear: each head's part of a row, times that head's own matrix.
#include "node.h"

enum { X, WEIGHTS, INPUTS };

typedef struct {
    const Variant *variant;
    HeadLinear linear;
    Size blocks;  // of rows
} Job;

static void multiply(void *data, size_t task) {
    const Job *job = data;
    job->variant->multiply_head(&job->linear, task / job->blocks, task % job->blocks * BLOCK_ROWS);
}

static const char *run(Call *call) {
    const Tensor *x = &call->inputs[X], *weights = &call->inputs[WEIGHTS];
    bool is_half = weights->type == HALF;
    REQUIRE(fits(weights, is_half ? HALF : FLOAT, SHAPE(FREE, FREE, FREE)),
            "the weights are not a matrix of floats for each head");
    REQUIRE(fits(x, FLOAT, SHAPE(FREE, weights->shape[0] * weights->shape[1])),
            "the weights do not fit the inputs");
    Job job = {call->variant,
               {.rows = x->shape[0],
                .heads = weights->shape[0],
                .inputs = weights->shape[1],
                .outputs = weights->shape[2],
                .x = x->data,
                .format = is_half ? FLOAT16 : FLOAT32,
                .weights = weights->data},
               divide_up(x->shape[0], BLOCK_ROWS)};
    HeadLinear *h = &job.linear;
    REQUIRE(h->y = output(call, 0, SHAPE(h->rows, h->heads * h->outputs)), "there is no output");
    parallel(call, multiply, h->heads * job.blocks, &job);
    return NULL;
}

const Operator head_linear_operator = {"HeadLinear", INPUTS, INPUTS, 1, {FLOAT, ANY}, {FLOAT}, run};

// specdec.Linear: a norm, a matrix product, a bias, an activation, a scale and a residual in one node.
#include <stdlib.h>

#include "node.h"

enum { X, WEIGHTS, NORM = WEIGHTS + 5, BIAS = NORM + 2, RESIDUAL, ZEROS, ORDER, INPUTS };

typedef struct {
    const Variant *variant;
    Linear linear;
} Job;

static void prepare(void *data, size_t row) {
    const Job *job = data;
    job->variant->prepare_row(&job->linear, row);
}

static void multiply(void *data, size_t task) {
    const Job *job = data;
    Size panels = job->linear.weights.panels;
    job->variant->multiply_panel(&job->linear, task / panels, task % panels);
}

// The blocks and all their arrays, in one allocation.
static Block *allocate_blocks(const Weights *weights, Size rows) {
    Size count = divide_up(rows, BLOCK_ROWS);
    Block *blocks = malloc(count * sizeof(Block) + CACHE_LINE + rows * row_bytes(weights));
    if (!blocks) return NULL;
    for (Size row = 0; row < rows; row += BLOCK_ROWS)
        blocks[row / BLOCK_ROWS] =
            block_at(weights, next_line(blocks + count), row, smaller(BLOCK_ROWS, rows - row));
    return blocks;
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    REQUIRE(fits(&in[X], FLOAT, SHAPE(FREE, FREE)), "x is no matrix");
    Job job = {call->variant,
               {
                   .rows = in[X].shape[0],
                   .inputs = in[X].shape[1],
                   .outputs = call->attributes.output_size,
                   .x = in[X].data,
                   .bias = in[BIAS].data,
                   .activation = call->attributes.activation,
                   .xielu = call->attributes.xielu,
                   .gated = call->attributes.gated,
                   .scale = call->attributes.scale,
                   .residual = in[RESIDUAL].data,
               }};
    Linear *linear = &job.linear;
    TRY(read_weights(&in[WEIGHTS], &in[ZEROS], linear->inputs, &linear->weights));
    TRY(read_order(&in[ORDER], linear->inputs, &linear->weights));
    TRY(read_norm(call, &in[NORM], linear->inputs, &linear->norm));
    Size panels = linear->weights.panels, width = linear->gated ? PANEL / 2 : PANEL;
    REQUIRE(linear->outputs > (panels - 1) * width && linear->outputs <= panels * width,
            "the weights do not fit the outputs");
    REQUIRE(!linear->bias || fits(&in[BIAS], FLOAT, SHAPE(panels * PANEL)),
            "the bias does not fit the weights");
    REQUIRE(!linear->residual || fits(&in[RESIDUAL], FLOAT, SHAPE(linear->rows, linear->outputs)),
            "the residual does not fit the output");
    REQUIRE(linear->y = output(call, 0, SHAPE(linear->rows, linear->outputs)), "there is no output");
    REQUIRE(linear->blocks = allocate_blocks(&linear->weights, linear->rows), "out of memory");

    parallel_if_large(call, prepare, linear->rows, &job, linear->rows * linear->inputs);
    parallel(call, multiply, divide_up(linear->rows, BLOCK_ROWS) * panels, &job);
    free(linear->blocks);
    return NULL;
}

const Operator linear_operator = {
    "Linear",
    2,
    INPUTS,
    1,
    {FLOAT, ANY, HALF, FLOAT, INT32, HALF, FLOAT, FLOAT, FLOAT, FLOAT, UINT8, INT32},
    {FLOAT},
    run,
};

// specdec.ReduceLogits: each row's largest logits with their ids, and its softmax denominator.
#include "node.h"

enum { LOGITS, INVERSE_TEMPERATURE, INPUTS };

typedef struct {
    const Variant *variant;
    Size size, count;
    const float *logits, *inverse_temperatures;
    float *top, *denominators;
    int32_t *ids;
} Job;

static void reduce(void *data, size_t row) {
    const Job *job = data;
    job->denominators[row] =
        job->variant->reduce_logits(job->logits + row * job->size, job->size, job->inverse_temperatures[row],
                                    job->top + row * job->count, job->ids + row * job->count);
}

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    REQUIRE(fits(&in[LOGITS], FLOAT, SHAPE(FREE, FREE)), "the logits are no matrix");
    Size rows = in[LOGITS].shape[0], size = in[LOGITS].shape[1], count = smaller(size, TOP_CANDIDATES);
    REQUIRE(fits(&in[INVERSE_TEMPERATURE], FLOAT, SHAPE(rows, 1)), "the temperatures do not fit the logits");
    Job job = {call->variant, size, count, in[LOGITS].data, in[INVERSE_TEMPERATURE].data, NULL, NULL, NULL};
    job.top = output(call, 0, SHAPE(rows, count));
    job.ids = output(call, 1, SHAPE(rows, count));
    job.denominators = output(call, 2, SHAPE(rows, 1));
    REQUIRE(job.top && job.ids && job.denominators, "an output is missing");
    parallel_if_large(call, reduce, rows, &job, rows * size);
    return NULL;
}

const Operator logits_operator = {"ReduceLogits",        INPUTS, INPUTS, 3, {FLOAT, FLOAT},
                                  {FLOAT, INT32, FLOAT}, run};

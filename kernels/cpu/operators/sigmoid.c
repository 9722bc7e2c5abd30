// specdec.Sigmoid: for gates. The built-in operator does not promise the same bits in tensors of every size.
#include "node.h"

typedef struct {
    const Variant *variant;
    Size size;
    const float *x;
    float *y;
} Job;

static void sigmoid(void *data, size_t row) {
    const Job *job = data;
    job->variant->sigmoid(job->x + row * job->size, job->size, job->y + row * job->size);
}

static const char *run(Call *call) {
    const Tensor *x = &call->inputs[0];
    REQUIRE(fits(x, FLOAT, SHAPE(FREE, FREE)), "x is no matrix");
    Job job = {call->variant, x->shape[1], x->data, output(call, 0, x->rank, x->shape)};
    REQUIRE(job.y, "there is no output");
    parallel_if_large(call, sigmoid, x->shape[0], &job, x->shape[0] * job.size);
    return NULL;
}

const Operator sigmoid_operator = {"Sigmoid", 1, 1, 1, {FLOAT}, {FLOAT}, run};

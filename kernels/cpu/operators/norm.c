// specdec.Norm: for the norms that no product follows, such as those of queries and keys.
#include "node.h"

enum { X, NORM, INPUTS = NORM + 2 };

typedef struct {
    const Variant *variant;
    Norm norm;
    Size size;
    const float *x;
    float *y;
} Job;

const char *read_norm(const Call *call, const Tensor *inputs, Size size, Norm *norm) {
    for (int i = 0; i < 2; i++)
        REQUIRE(!inputs[i].data || fits(&inputs[i], FLOAT, SHAPE(size)), "the norm does not fit the inputs");
    *norm = (Norm){inputs[0].data, inputs[1].data, call->attributes.epsilon, call->attributes.centred};
    return NULL;
}

static void normalize(void *data, size_t row) {
    const Job *job = data;
    job->variant->normalize(&job->norm, job->x + row * job->size, job->size, job->y + row * job->size);
}

static const char *run(Call *call) {
    const Tensor *x = &call->inputs[X];
    REQUIRE(fits(x, FLOAT, SHAPE(FREE, FREE)), "x is no matrix");
    Job job = {.variant = call->variant, .size = x->shape[1], .x = x->data};
    TRY(read_norm(call, &call->inputs[NORM], job.size, &job.norm));
    REQUIRE(job.y = output(call, 0, x->rank, x->shape), "there is no output");
    parallel_if_large(call, normalize, x->shape[0], &job, x->shape[0] * job.size);
    return NULL;
}

const Operator norm_operator = {"Norm", 2, INPUTS, 1, {FLOAT, FLOAT, FLOAT}, {FLOAT}, run};

// specdec.Embedding: rows of a matrix that is stored for specdec.Linear.
#include "node.h"

enum { IDS, WEIGHTS, INPUTS = WEIGHTS + 5 };

static const char *run(Call *call) {
    const Tensor *in = call->inputs;
    Size size = call->attributes.output_size;
    Weights weights;
    REQUIRE(fits(&in[IDS], INT32, SHAPE(FREE)), "the ids are no vector");
    REQUIRE(size > 0 && size < INT32_MAX, "the size is out of range");
    TRY(read_weights(&in[WEIGHTS], NULL, size, &weights));
    float *y = output(call, 0, SHAPE(in[IDS].shape[0], size));
    REQUIRE(y, "there is no output");

    const int32_t *ids = in[IDS].data;
    for (Size i = 0; i < in[IDS].shape[0]; i++) {
        REQUIRE(ids[i] >= 0 && ids[i] < weights.panels * PANEL, "an id lies outside the table");
        call->variant->embed(&weights, ids[i], size, y + i * size);
    }
    return NULL;
}

const Operator embedding_operator = {"Embedding", 2,  INPUTS, 1, {INT32, ANY, HALF, FLOAT, INT32, HALF},
                                     {FLOAT},     run};

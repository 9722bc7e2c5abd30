// Checks the inputs that make up a matrix of weights.
#include "node.h"

enum { VALUES, SCALES, FACTORS, OUTLIERS, OUTLIER_WEIGHTS };

static const char *read_outliers(const Tensor *inputs, Size size, Weights *w) {
    REQUIRE(fits(&inputs[OUTLIERS], INT32, SHAPE(FREE)) && inputs[OUTLIERS].shape[0] <= CHUNK,
            "there are too many outliers");
    w->outliers = inputs[OUTLIERS].data;
    w->outlier_count = inputs[OUTLIERS].shape[0];
    for (Size i = 0; i < w->outlier_count; i++)
        REQUIRE(w->outliers[i] >= 0 && w->outliers[i] < size, "an outlier is no input");
    REQUIRE(fits(&inputs[OUTLIER_WEIGHTS], HALF, SHAPE(w->panels, w->outlier_count, PANEL)),
            "the outliers' weights do not fit");
    w->outlier_weights = inputs[OUTLIER_WEIGHTS].data;
    return NULL;
}

const char *read_weights(const Tensor *inputs, const Tensor *zeros, Size size, Weights *w) {
    const Tensor *values = &inputs[VALUES];
    *w = (Weights){.depth = divide_up(size, CHUNK) * CHUNK, .values = values->data};
    if (fits(values, FLOAT, SHAPE(FREE, w->depth, PANEL))) w->format = FLOAT32;
    else if (fits(values, HALF, SHAPE(FREE, w->depth, PANEL))) w->format = FLOAT16;
    else if (fits(values, UINT8, SHAPE(FREE, w->depth / 4, PANEL, 4))) w->format = INT8;
    else if (fits(values, UINT8, SHAPE(FREE, w->depth / 8, PANEL, 4))) w->format = INT4;
    else return "the weights do not fit the inputs";
    w->panels = values->shape[0];
    w->zeros = zeros ? zeros->data : NULL;
    if (!is_quantized(w->format)) return w->zeros ? "floats have no zero points" : NULL;

    REQUIRE(fits(&inputs[SCALES], HALF, SHAPE(w->panels, FREE, PANEL)), "the scales do not fit the weights");
    Size groups = inputs[SCALES].shape[1];
    w->scales = inputs[SCALES].data;
    w->group = w->depth / groups;
    bool is_usable = w->group % CHUNK == 0 || (w->zeros && w->group == MIN_GROUP);
    REQUIRE(w->group * groups == w->depth && is_usable && w->group <= MAX_GROUP,
            "the scales give no usable size of group");
    REQUIRE(!w->zeros || fits(zeros, UINT8, SHAPE(w->panels, groups, PANEL)),
            "the zero points do not fit the scales");
    REQUIRE(fits(&inputs[FACTORS], FLOAT, SHAPE(w->depth)), "the factors do not fit the weights");
    w->factors = inputs[FACTORS].data;
    return inputs[OUTLIERS].data ? read_outliers(inputs, size, w) : NULL;
}

const char *read_order(const Tensor *order, Size size, Weights *w) {
    if (!order->data) return NULL;
    REQUIRE(w->zeros && fits(order, INT32, SHAPE(size)), "the order does not fit the weights");
    w->order = order->data;
    uint32_t largest = 0;  // unsigned, so that a negative index is too large as well
    for (Size i = 0; i < size; i++)
        largest = (uint32_t)w->order[i] > largest ? (uint32_t)w->order[i] : largest;
    REQUIRE(largest < size && largest <= INT32_MAX, "the order names no input");
    return NULL;
}

// What every operator needs: its signature, its attributes, and tensors whose shapes have been checked.
// A bundle is not trusted, so no step runs before every size and index that it relies on is known to fit.
#pragma once

#include "../kernels.h"
#include "ort.h"

enum { MAX_INPUTS = 21, MAX_OUTPUTS = 4 };

typedef struct {
    void *data;  // NULL if the input is left out or empty
    ElementType type;
    size_t rank;
    const int64_t *shape;
} Tensor;

// The attributes of all the operators. One that a node lacks is 0.
typedef struct {
    int64_t output_size, gated, centred, heads, window, chunk, bidirectional, latent;
    float epsilon, scale, softcap;
    int64_t inner_size, top_k, sigmoid, normalized, weighs_input, ungated;
    float alpha, limit;
    int64_t groups, chosen_groups, scored_by, sparsemixer;
    float margin;
    Activation activation;
    Xielu xielu;
} Attributes;

// One run of one node.
typedef struct {
    const OrtApi *api;
    OrtKernelContext *context;
    const Variant *variant;
    Attributes attributes;
    Tensor inputs[MAX_INPUTS];
    OrtStatus *status;  // ONNX Runtime's own error, if a call to it failed
} Call;

typedef struct {
    const char *name;
    size_t required_inputs, input_count, output_count;
    ElementType inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
    const char *(*run)(Call *);  // returns what is wrong, or NULL
} Operator;

extern const Operator linear_operator, embedding_operator, norm_operator, logits_operator, experts_operator;
extern const Operator half_attention_operator, float_attention_operator, int8_attention_operator;
extern const Operator convolve_operator, delta_net_operator, mamba_operator, sigmoid_operator,
    head_linear_operator;

#define REQUIRE(condition, complaint)       \
    do {                                    \
        if (!(condition)) return complaint; \
    } while (0)
#define TRY(expression)                        \
    do {                                       \
        const char *complaint_ = (expression); \
        if (complaint_) return complaint_;     \
    } while (0)

enum { FREE = -1 };
#define SHAPE(...) \
    sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]) { __VA_ARGS__ }

// Whether the tensor is there, not empty, and of this type and SHAPE. A FREE size may be any.
bool fits(const Tensor *tensor, ElementType type, size_t rank, const int64_t *shape);

// An output of this SHAPE, or NULL with `call->status` set.
void *output(Call *call, size_t index, size_t rank, const int64_t *shape);

// Runs task(job, 0) to task(job, count - 1) on the session's threads. Each thread takes a run of neighbours.
void parallel(Call *call, void (*task)(void *, size_t), Size count, void *job);

// The same, on this thread alone if the tasks touch so few numbers in all that sharing them would take
// longer.
void parallel_if_large(Call *call, void (*task)(void *, size_t), Size count, void *job, Size numbers);

// From two inputs in a row: weight and bias.
const char *read_norm(const Call *call, const Tensor *inputs, Size size, Norm *norm);

// From five inputs in a row: values, scales, factors, outliers and their weights. A row has `size` inputs.
// `zeros` is NULL for an operator that takes no kept weights.
const char *read_weights(const Tensor *inputs, const Tensor *zeros, Size size, Weights *weights);

// The order of the inputs, if kept weights have one.
const char *read_order(const Tensor *order, Size size, Weights *weights);

static inline Size whole_lines(Size bytes) { return divide_up(bytes, CACHE_LINE) * CACHE_LINE; }
static inline char *next_line(void *memory) { return (char *)memory + -(uintptr_t)memory % CACHE_LINE; }

// The scratch memory that one row of activations takes before it meets these weights: whole cache lines.
Size row_bytes(const Weights *weights);

// The block of `rows` rows that starts `first` rows into that memory.
Block block_at(const Weights *weights, char *scratch, Size first, Size rows);

void copy_row(const Weights *weights, const Block *from, Size source, const Block *to, Size row);

// Joins an operator to a variant, in the form that ONNX Runtime takes. It lasts as long as the process.
const OrtCustomOp *describe(const Operator *operator, const Variant * variant);

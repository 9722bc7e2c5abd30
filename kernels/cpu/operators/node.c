// An Operator as ONNX Runtime sees it.
#include "node.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    OrtCustomOp base;
    const Operator *operator;
    const Variant *variant;
} Description;

typedef struct {
    const OrtApi *api;
    const Description *description;
    Attributes attributes;
} Node;

bool fits(const Tensor *tensor, ElementType type, size_t rank, const int64_t *shape) {
    if (!tensor->data || tensor->type != type || tensor->rank != rank) return false;
    for (size_t i = 0; i < rank; i++)
        if (tensor->shape[i] < 1 || (shape[i] != FREE && tensor->shape[i] != shape[i])) return false;
    return true;
}

void *output(Call *call, size_t index, size_t rank, const int64_t *shape) {
    OrtValue *value = NULL;
    void *data = NULL;
    if (!call->status)
        call->status = call->api->KernelContext_GetOutput(call->context, index, shape, rank, &value);
    if (value) call->status = call->api->GetTensorMutableData(value, &data);
    return data;
}

void parallel(Call *call, void (*task)(void *, size_t), Size count, void *job) {
    if (!call->status)
        call->status = call->api->KernelContext_ParallelFor(call->context, task, count, 0, job);
}

void parallel_if_large(Call *call, void (*task)(void *, size_t), Size count, void *job, Size numbers) {
    if (count > 1 && numbers >= 8192) parallel(call, task, count, job);
    else
        for (Size i = 0; i < count; i++) task(job, i);
}

static OrtStatus *refuse(const OrtApi *api, const Operator *operator, const char *complaint) {
    char message[200];
    snprintf(message, sizeof message, "specdec.%s: %s", operator->name, complaint);
    return api->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

static OrtStatus *read_inputs(Call *call) {
    const OrtApi *api = call->api;
    size_t count = 0;
    OrtStatus *status = api->KernelContext_GetInputCount(call->context, &count);
    for (size_t i = 0; !status && i < count && i < MAX_INPUTS; i++) {
        const OrtValue *value = NULL;
        Tensor *input = &call->inputs[i];
        if ((status = api->KernelContext_GetInput(call->context, i, &value)) || !value) continue;
        status =
            api->GetTensorElementTypeAndShapeDataReference(value, &input->type, &input->shape, &input->rank);
        if (!status) status = api->GetTensorMutableData((OrtValue *)value, &input->data);
        if (!status && (uintptr_t)input->data % (input->type == UINT8 ? 1 : input->type == HALF ? 2 : 4))
            status = api->CreateStatus(ORT_INVALID_ARGUMENT, "specdec.Tensor: its data is misaligned");
    }
    return status;
}

static OrtStatus *compute(void *kernel, OrtKernelContext *context) {
    const Node *node = kernel;
    const Operator *operator = node->description->operator;
    Call call = {node->api, context, node->description->variant, node->attributes, {{0}}, NULL};
    call.status = read_inputs(&call);
    const char *complaint = call.status ? NULL : operator->run(&call);
    return call.status || !complaint ? call.status : refuse(node->api, operator, complaint);
}

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *api, const OrtKernelInfo *info, void **kernel) {
    static const char *const activations[] = {"", "silu", "gelu", "gelu_tanh", "relu", "relu2", "xielu"};
    Node node = {api, (const Description *)op, {0}};
    Attributes *found = &node.attributes;
#define READ(type, name) api->ReleaseStatus(api->KernelInfoGetAttribute_##type(info, #name, &found->name))
    READ(int64, output_size), READ(int64, gated), READ(int64, centred), READ(int64, heads),
        READ(int64, window), READ(int64, chunk), READ(int64, bidirectional), READ(int64, latent);
    READ(float, epsilon), READ(float, scale), READ(float, softcap);
    READ(int64, inner_size), READ(int64, top_k), READ(int64, sigmoid), READ(int64, normalized);
    READ(int64, weighs_input), READ(int64, ungated), READ(float, alpha), READ(float, limit);
    READ(int64, groups), READ(int64, chosen_groups), READ(int64, scored_by);
    READ(int64, sparsemixer), READ(float, margin);
#define READ_XIELU(name) \
    api->ReleaseStatus(api->KernelInfoGetAttribute_float(info, #name, &found->xielu.name))
    READ_XIELU(positive), READ_XIELU(negative), READ_XIELU(slope), READ_XIELU(ceiling);

    char name[16] = "";
    size_t size = sizeof name;
    api->ReleaseStatus(api->KernelInfoGetAttribute_string(info, "activation", name, &size));
    while (size > sizeof name || strcmp(name, activations[found->activation]) != 0)
        if (++found->activation > XIELU) return refuse(api, node.description->operator, "unknown activation");

    if (!(*kernel = malloc(sizeof node))) return api->CreateStatus(ORT_FAIL, "out of memory");
    memcpy(*kernel, &node, sizeof node);
    return NULL;
}

static const Operator *of(const OrtCustomOp *op) { return ((const Description *)op)->operator; }
static const char *name_of(const OrtCustomOp *op) { return of(op)->name; }
static const char *on_cpu(const OrtCustomOp *op) { return NULL; }
static ElementType input_type(const OrtCustomOp *op, size_t i) { return of(op)->inputs[i]; }
static size_t input_count(const OrtCustomOp *op) { return of(op)->input_count; }
static ElementType output_type(const OrtCustomOp *op, size_t i) { return of(op)->outputs[i]; }
static size_t output_count(const OrtCustomOp *op) { return of(op)->output_count; }
static int is_optional(const OrtCustomOp *op, size_t i) { return i >= of(op)->required_inputs; }
static int by_default(const OrtCustomOp *op, size_t i) { return 0; }  // required, and in ordinary memory

const OrtCustomOp *describe(const Operator *operator, const Variant *variant) {
    Description *description = malloc(sizeof *description);
    if (!description) return NULL;
    OrtCustomOp base = {
        .version = CUSTOM_OP_VERSION,
        .GetName = name_of,
        .GetExecutionProviderType = on_cpu,
        .GetInputType = input_type,
        .GetInputTypeCount = input_count,
        .GetOutputType = output_type,
        .GetOutputTypeCount = output_count,
        .KernelDestroy = free,
        .GetInputCharacteristic = is_optional,
        .GetOutputCharacteristic = by_default,
        .GetInputMemoryType = by_default,
        .CreateKernelV2 = create,
        .KernelComputeV2 = compute,
    };
    *description = (Description){base, operator, variant};
    return &description->base;
}

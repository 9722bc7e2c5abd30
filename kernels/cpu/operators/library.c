// The library's entry points.
#include "node.h"

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

static const Operator *const operators[] = {
    &linear_operator,         &embedding_operator,       &norm_operator,           &logits_operator,
    &half_attention_operator, &float_attention_operator, &convolve_operator,       &delta_net_operator,
    &sigmoid_operator,        &experts_operator,         &int8_attention_operator, &mamba_operator,
    &head_linear_operator,
};

// For the runtime, which chooses a variant and then has ONNX Runtime register it on the same thread.
static _Thread_local const Variant *chosen;

EXPORT const char *specdec_variant_name(int index) { return variant_name(index); }

EXPORT int specdec_choose_variant(const char *name) {
    chosen = find_variant(name);
    return chosen != NULL;
}

// The CUDA operators are the runtime's own, but ONNX Runtime takes operators only from a library. So the
// runtime can have this thread's next registration handed on to it.
typedef OrtStatus *Registrar(OrtSessionOptions *, const OrtApi *);
static _Thread_local Registrar *registrar;

EXPORT void specdec_choose_registrar(Registrar *function) { registrar = function; }

// Their KernelDestroy. It cannot be Python's, since a session may end after the interpreter has.
EXPORT void specdec_destroy_nothing(void *kernel) {}

// For ONNX Runtime. A domain must outlive its sessions and nothing tells when they end, so its kilobyte
// stays.
EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    const OrtApi *api = base->GetApi(ORT_VERSION);
    if (!api)
        return base->GetApi(1)->CreateStatus(ORT_FAIL, "specdec's kernel needs ONNX Runtime 1.24 or later");
    if (registrar) return registrar(options, api);
    const Variant *variant = chosen ? chosen : find_variant(variant_name(0));
    OrtCustomOpDomain *domain;
    OrtStatus *status = api->CreateCustomOpDomain("specdec", &domain);
    for (size_t i = 0; !status && i < sizeof operators / sizeof operators[0]; i++) {
        const OrtCustomOp *op = describe(operators[i], variant);
        status = op ? api->CustomOpDomain_Add(domain, op) : api->CreateStatus(ORT_FAIL, "out of memory");
    }
    return status ? status : api->AddCustomOpDomain(options, domain);
}

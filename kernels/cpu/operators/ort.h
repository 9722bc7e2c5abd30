// The little of ONNX Runtime's C API that the operators use. Its wheel has no headers, but the API is a table
// of functions that only ever grows, so each is declared here by its place in onnxruntime_c_api.h.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ORT_VERSION = 24, ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };

typedef enum { ANY = 0, FLOAT = 1, UINT8 = 2, INT32 = 6, HALF = 10 } ElementType;

typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtCustomOp OrtCustomOp;

#define AT(place, result, name, ...) \
    struct {                         \
        void *before_##name[place];  \
        result (*name)(__VA_ARGS__); \
    }

typedef union {
    OrtStatus *(*CreateStatus)(int code, const char *message);
    AT(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **);
    AT(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const OrtCustomOp *);
    AT(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *);
    AT(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **);
    AT(85, OrtStatus *, KernelInfoGetAttribute_float, const OrtKernelInfo *, const char *, float *);
    AT(86, OrtStatus *, KernelInfoGetAttribute_int64, const OrtKernelInfo *, const char *, int64_t *);
    AT(87, OrtStatus *, KernelInfoGetAttribute_string, const OrtKernelInfo *, const char *, char *, size_t *);
    AT(88, OrtStatus *, KernelContext_GetInputCount, const OrtKernelContext *, size_t *);
    AT(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue **);
    AT(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t,
       OrtValue **);
    AT(93, void, ReleaseStatus, OrtStatus *);
    AT(274, OrtStatus *, KernelContext_ParallelFor, const OrtKernelContext *, void (*)(void *, size_t),
       size_t, size_t, void *);
    AT(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, const OrtValue *, ElementType *,
       const int64_t **, size_t *);
} OrtApi;

typedef struct {
    const OrtApi *(*GetApi)(uint32_t version);
} OrtApiBase;

// As of version 16, the first whose operators can return errors. ONNX Runtime reads no later field.
enum { CUSTOM_OP_VERSION = 16 };
struct OrtCustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    ElementType (*GetInputType)(const OrtCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    ElementType (*GetOutputType)(const OrtCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetOutputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t);
    void *variadic[4];
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **);
    OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
};

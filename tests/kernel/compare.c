// Holds variants to the reference, to the bit, on seeded random cases. For each it prints the name and a
// digest of all results, which must be the same on every architecture. Each array is allocated at its exact
// size, so that the address sanitiser sees any step outside it.
//
// It tries the variants that the processor can run or, with -DEMULATED=name_variant, that one alone.
// Given names, it only prints those variants' digests, which saves running the reference under QEMU.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../kernels/cpu/kernels.h"

extern const Variant reference_variant;

enum { CASES = 48 };
static uint64_t state, digest;
static void *arrays[64];
static int array_count;

static Size below(Size limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (Size)(state >> 33) % limit;
}

static void *array(Size bytes) { return arrays[array_count++] = calloc(1, bytes); }

static void *numbers(Format format, Size count, float spread) {
    void *values = array(count * format / 8);
    for (Size i = 0; i < count; i++) {
        float value = (float)(below(4001) - 2000) * spread / 2000;
        if (format == FLOAT16) ((Half *)values)[i] = (Half)value;
        else ((float *)values)[i] = value;
    }
    return values;
}

static float *floats(Size count, float spread) { return numbers(FLOAT32, count, spread); }

static void record(const void *result, Size bytes) {
    for (Size i = 0; i < bytes; i++) digest = (digest ^ ((const uint8_t *)result)[i]) * 1099511628211u;
}

static Norm some_norm(Size size) {
    Norm norm = {.epsilon = 1e-5f, .centred = below(2)};
    norm.weight = floats(size, 2);
    if (norm.centred) norm.bias = floats(size, 1);
    return norm;
}

// `extreme` codes are all the largest, which makes a product saturate if anything can.
static Weights some_weights(Format format, Size group, Size inputs, bool kept, bool extreme) {
    Weights w = {.format = format, .panels = 1 + below(3), .depth = divide_up(inputs, CHUNK) * CHUNK};
    Size count = w.panels * w.depth * PANEL;
    if (!is_quantized(format)) {
        w.values = numbers(format, count, 1);
        return w;
    }
    uint8_t *codes = array(count * format / 8);
    for (Size i = 0; i < count * format / 8; i++) codes[i] = extreme ? 255 : (uint8_t)below(256);
    w.values = codes, w.group = group;
    w.scales = numbers(FLOAT16, count / group, 0.01f);
    w.factors = floats(w.depth, 2);
    if (kept) {
        uint8_t *zeros = array(count / group);
        for (Size i = 0; i < count / group; i++) zeros[i] = extreme ? 0 : (uint8_t)below(1 << format);
        w.zeros = zeros;
    }
    if (kept && below(2)) {
        int32_t *order = array(inputs * sizeof(int32_t));
        for (Size i = 0; i < inputs; i++) order[i] = (int32_t)below(inputs);
        w.order = order;
    }
    if (below(3)) {
        w.outlier_count = 1 + below(CHUNK);
        int32_t *outliers = array(w.outlier_count * sizeof(int32_t));
        for (Size i = 0; i < w.outlier_count; i++) outliers[i] = (int32_t)below(inputs);
        w.outliers = outliers;
        w.outlier_weights = numbers(FLOAT16, w.panels * w.outlier_count * PANEL, 1);
    }
    return w;
}

static void any_linear(const Variant *variant, int index, Format format, bool kept) {
    // Every height of tile, and then several blocks.
    Linear l = {.rows = index < 26 ? index + 1 : 27 + below(2 * BLOCK_ROWS)};
    Size group = is_quantized(format) ? CHUNK * (1 + below(4)) : CHUNK;
    l.inputs = group * (1 + below(2));
    l.inputs -= below(2) ? below(CHUNK) : 0;
    if (kept && below(2)) group = MIN_GROUP;
    l.weights = some_weights(format, group, l.inputs, kept, index % 5 == 0);
    l.gated = below(2), l.activation = (Activation)below(XIELU + 1);
    l.xielu = (Xielu){0.8f, 0.7f, 0.5f, -1e-6f};
    l.outputs = l.weights.panels * (l.gated ? PANEL / 2 : PANEL) - below(3);
    float *x = floats(l.rows * l.inputs, 3);
    if (l.rows > 2) {  // a row of zeros, and one that the rotation spreads into equal neighbours
        memset(x, 0, 2 * l.inputs * sizeof(float));
        x[l.inputs] = 1000;
    }
    l.x = x;
    if (below(2)) l.norm = some_norm(l.inputs);
    if (below(2)) l.bias = floats(l.weights.panels * PANEL, 1);
    if (below(2)) l.residual = floats(l.rows * l.outputs, 1);
    if (below(2)) l.row_scales = floats(l.rows, 1), l.scale = 0.22f;
    if (!below(3)) l.alpha = 1.702f, l.limit = 3;
    l.y = array(l.rows * l.outputs * sizeof(float));

    Size blocks = divide_up(l.rows, BLOCK_ROWS), depth = l.weights.depth;
    l.blocks = array(blocks * sizeof(Block));
    for (Size i = 0; i < blocks; i++) {
        Size rows = smaller(BLOCK_ROWS, l.rows - i * BLOCK_ROWS), scales = rows * depth / group * 4;
        l.blocks[i] = (Block){rows, array(rows * depth * (is_quantized(format) ? 1 : 4)), array(scales),
                              array(scales), array(rows * CHUNK * sizeof(float))};
    }
    for (Size row = 0; row < l.rows; row++) variant->prepare_row(&l, row);
    for (Size i = 0; i < blocks; i++)
        for (Size panel = 0; panel < l.weights.panels; panel++) variant->multiply_panel(&l, i, panel);
    record(l.y, l.rows * l.outputs * sizeof(float));

    if (kept) return;  // an embedding never is
    float *row = array(l.inputs * sizeof(float));
    variant->embed(&l.weights, below(l.weights.panels * PANEL), l.inputs, row);
    record(row, l.inputs * sizeof(float));
}

static void linear(const Variant *variant, int index, Format format) {
    any_linear(variant, index, format, false);
}

static void kept_linear(const Variant *variant, int index, Format format) {
    any_linear(variant, index, format, true);
}

// In 8 bits, a small float serves both as four codes and as a step.
static void *some_cache(const Attention *a, Size bytes_per_position) {
    Size bytes = a->kv_heads * a->capacity * bytes_per_position;
    return a->format == INT8 ? floats(bytes / 4, 0.02f) : numbers(a->format, bytes * 8 / a->format, 3);
}

static void any_attention(const Variant *variant, int index, Format format, Size latent_size) {
    static const Size head_sizes[] = {8, 16, 24, 64, 80, 128, 20, MAX_HEAD_SIZE};
    Attention a = {
        .kv_heads = 1 + below(2), .head_size = head_sizes[index % 8], .format = format, .scale = 0.3f};
    Size group = 1 + below(3), width = 1 + below(a.head_size > 128 ? 3 : 24),
         start = below(3) ? below(150) : 0;
    if (latent_size) {
        a.latent_size = latent_size;
        a.kv_heads = 1;
        group = 1 + below(latent_size > 128 ? 3 : 20);
    }
    bool paged = below(2);
    a.heads = a.kv_heads * group, a.capacity = paged ? (1 + divide_up(start + width, CHUNK)) * CHUNK
                                                     : divide_up(start + width, PANEL) * PANEL;
    Size count = width + (paged ? below(6) : 0);
    a.window = below(2) ? 1 + below(80) : 0;
    a.chunk = below(3) ? 0 : 1 + below(100);
    a.sinks = below(3) ? NULL : floats(a.heads, 3);
    a.softcap = below(3) ? 0 : 5;
    a.rotary_pairs = below(3) * a.head_size / 4;
    if (a.rotary_pairs) {
        a.cos = floats((start + count) * a.rotary_pairs, 1);
        a.sin = floats((start + count) * a.rotary_pairs, 1);
    }
    a.bidirectional = count == width && index % 2;
    Size results = count * a.heads * value_size(&a);
    a.qkv = floats(count * row_size(&a), 3);
    a.keys = some_cache(&a, position_bytes(&a));
    a.values = some_cache(&a, bytes_of_value(&a));
    a.y = array(results * sizeof(float));
    Token *tokens = array(count * sizeof(Token));
    for (Size i = 0; i < count; i++) {
        Size parent = i < width ? i - 1 : below(i);
        tokens[i] = (Token){count - 1 - i, i ? tokens[parent].position + 1 : start, parent};
    }

    Size block_count = divide_up(a.capacity, CHUNK);
    int32_t *blocks = array(block_count * sizeof(int32_t));
    for (Size i = 0; i < block_count; i++) blocks[i] = (int32_t)(block_count - 1 - i);

    Sequence sequence = {0, start, width, count, below(CHUNK - 5), tokens, paged ? blocks : NULL};
    for (Size head = 0; head < a.kv_heads; head++) {
        variant->store_head(&a, &sequence, head);
        for (Size q = 0; q < count * group; q += BLOCK_QUERIES) variant->attend(&a, &sequence, head, q);
    }
    record(a.y, results * sizeof(float));
    record(a.keys, a.kv_heads * a.capacity * position_bytes(&a));
    record(a.values, a.kv_heads * a.capacity * bytes_of_value(&a));
}

static void attention(const Variant *variant, int index, Format format) {
    any_attention(variant, index, format, 0);
}

static void latent_attention(const Variant *variant, int index, Format format) {
    any_attention(variant, index % 2, format, index ? 1 + below(80) : MAX_HEAD_SIZE);
}

static void head_linear(const Variant *variant, int index, Format format) {
    HeadLinear h = {.rows = 1 + below(index ? 8 : BLOCK_ROWS), .heads = 1 + below(3), .format = format};
    h.inputs = 1 + below(140);
    h.outputs = 1 + below(100);
    h.x = floats(h.rows * h.heads * h.inputs, 3);
    h.weights = numbers(format, h.heads * h.inputs * h.outputs, 1);
    h.y = array(h.rows * h.heads * h.outputs * sizeof(float));
    for (Size head = 0; head < h.heads; head++) variant->multiply_head(&h, head, 0);
    record(h.y, h.rows * h.heads * h.outputs * sizeof(float));
}

static void row_steps(const Variant *variant, int index, Format format) {
    Size size = 1 + below(index % 2 ? 100 : 3000), count = smaller(size, TOP_CANDIDATES);
    float *x = floats(size, 60), *y = array(size * sizeof(float)), *top = array(count * sizeof(float));
    Norm norm = some_norm(size);
    variant->normalize(&norm, x, size, y);
    record(y, size * sizeof(float));

    int32_t *ids = array(count * sizeof(int32_t));
    if (size > 1) x[below(size)] = -INFINITY;
    float denominator = variant->reduce_logits(x, size, 1.25f, top, ids);
    record(&denominator, sizeof denominator);
    record(top, count * sizeof(float));
    record(ids, count * sizeof(int32_t));
}

static void experts(const Variant *variant, int index, Format format) {
    Router router = {.experts = index ? 1 + below(140) : MAX_EXPERTS, .sigmoid = below(2)};
    router.top_k = 1 + below(smaller(router.experts, 10)), router.normalized = below(2);
    if (below(2)) router.choice_bias = floats(router.experts, 0.1f);
    if (below(2)) router.factors = floats(router.experts, 2);
    if (index % 3 == 0 && router.experts % 2 == 0 && router.experts >= 2 * router.top_k + 2)
        router.groups = 2, router.chosen_groups = 1, router.scored_by = 1 + below(2);
    router.sparsemixer = index % 4 == 1, router.margin = 0.5f;
    Pick *picks = array(router.top_k * sizeof(Pick));
    variant->route(&router, floats(router.experts, index % 2 ? 4 : 100), picks);
    for (Size i = 0; i < router.top_k; i++) picks[i].row = below(router.top_k);
    record(picks, router.top_k * sizeof(Pick));

    Mixture mixture = {.top_k = router.top_k, .size = 1 + below(200), .picks = picks};
    mixture.results = floats(router.top_k * mixture.size, 3);
    if (below(2)) mixture.scale = 0.22f;
    if (below(2)) mixture.residual = floats(mixture.size, 1);
    mixture.y = array(mixture.size * sizeof(float));
    variant->mix(&mixture, 0);
    record(mixture.y, mixture.size * sizeof(float));
}

// A run of `length` places, each of which names any row of the history or of the tokens.
static Convolution some_convolution(Size channels, Size row_size, Size length) {
    Convolution c = {.taps = 1 + below(4), .channels = channels, .row_size = row_size};
    c.history_rows = 1 + below(4), c.tokens = 1 + below(4), c.length = c.taps - 1 + length;
    c.history = floats(c.history_rows * row_size, 3);
    c.x = floats(c.tokens * row_size, 3);
    c.weight = floats(c.taps * channels, 1);
    c.bias = floats(channels, 1);
    int32_t *run = array(c.length * sizeof(int32_t));
    for (Size i = 0; i < c.length; i++) run[i] = (int32_t)below(c.history_rows + c.tokens);
    c.run = run;
    return c;
}

static void gates(const Variant *variant, int index, Format format) {
    Size channels = 1 + below(200), first = below(channels), count = channels - first;
    Convolution c = some_convolution(channels, channels + below(3), 1);
    float *y = array(count * sizeof(float));
    variant->convolve(&c, c.length - 1, first, count, y);
    record(y, count * sizeof(float));
    variant->sigmoid(floats(count, index % 2 ? 4 : 200), count, y);
    record(y, count * sizeof(float));
}

static void recurrence(RecurrentStep *step, int index) {
    static const Size sizes[][2] = {{128, MAX_DELTA_SIZE}, {MAX_DELTA_SIZE, 128}};
    Recurrence d = {.slots = 1, .key_heads = 1 + below(2)};
    d.heads = d.key_heads * (1 + below(2));
    d.key_size = index < 2 ? sizes[index][0] : 1 + below(40);
    d.value_size = index < 2 ? sizes[index][1] : 1 + below(80);
    Size values = d.heads * d.value_size, channels = 2 * d.key_heads * d.key_size + values;
    d.convolution = some_convolution(channels, channels + values + 2 * d.heads, 3);
    d.a_log = floats(d.heads, 4);
    d.dt_bias = floats(d.heads, index % 2 ? 2 : 100);
    d.skip = floats(d.heads, 2);
    d.min_step = index % 3 ? 0 : 0.5f;
    d.max_step = index % 4 ? INFINITY : 1;
    Size outputs = d.convolution.tokens * values * sizeof(float), cells = d.key_size * d.value_size;
    d.y = array(outputs);
    d.gate = array(outputs);
    float *matrix = floats(cells, 1), *copy = array(cells * sizeof(float));
    Size head = below(d.heads), place = d.convolution.taps - 1;
    step(&d, head, place, matrix, matrix);  // a settled position, and two open ones
    step(&d, head, place + 1, matrix, copy);
    step(&d, head, place + 2, copy, copy);
    record(matrix, cells * sizeof(float));
    record(copy, cells * sizeof(float));
    record(d.y, outputs);
    record(d.gate, outputs);
}

static void delta_rule(const Variant *variant, int index, Format format) {
    recurrence(variant->advance, index);
}

static void mamba(const Variant *variant, int index, Format format) { recurrence(variant->scan, index); }

static const struct {
    const char *name;
    void (*run)(const Variant *, int, Format);
    Format format;
} kinds[] = {
    {"linear", linear, INT4},
    {"linear", linear, INT8},
    {"linear", linear, FLOAT16},
    {"linear", linear, FLOAT32},
    {"attention", attention, FLOAT16},
    {"attention", attention, FLOAT32},
    {"row steps", row_steps, FLOAT32},
    {"experts", experts, FLOAT32},
    {"gates", gates, FLOAT32},
    {"delta rule", delta_rule, FLOAT32},
    {"attention", attention, INT8},
    {"kept linear", kept_linear, INT4},
    {"kept linear", kept_linear, INT8},
    {"mamba", mamba, FLOAT32},
    {"latent attention", latent_attention, FLOAT16},
    {"latent attention", latent_attention, FLOAT32},
    {"head linear", head_linear, FLOAT16},
    {"head linear", head_linear, FLOAT32},
};
enum { KINDS = sizeof kinds / sizeof kinds[0] };

static uint64_t run_case(const Variant *variant, int kind, int index) {
    state = (uint64_t)(1000 * kind + index) * 0x9e3779b97f4a7c15u, digest = 0;
    kinds[kind].run(variant, index, kinds[kind].format);
    while (array_count) free(arrays[--array_count]);
    return digest;
}

static void compare(const char *name, const Variant *variant) {
    static uint64_t expected[KINDS][CASES];
    uint64_t total = 0;
    for (int kind = 0; kind < KINDS; kind++)
        for (int index = 0; index < CASES; index++) {
            uint64_t *wanted = &expected[kind][index];
            if (!*wanted) *wanted = run_case(&reference_variant, kind, index);
            if (variant != &reference_variant && run_case(variant, kind, index) != *wanted) {
                fprintf(stderr, "%s differs: %s in %d bits, case %d\n", name, kinds[kind].name,
                        kinds[kind].format, index);
                exit(1);
            }
            total = total * 31 + *wanted;
        }
    printf("%s %llx\n", name, (unsigned long long)total);
}

#ifndef EMULATED
static void print_digest(const char *name) {
    const Variant *variant = find_variant(name);
    if (!variant) return;
    uint64_t total = 0;
    for (int kind = 0; kind < KINDS; kind++)
        for (int index = 0; index < CASES; index++) total = total * 31 + run_case(variant, kind, index);
    printf("%s %llx\n", name, (unsigned long long)total);
}
#endif

int main(int count, char **arguments) {
#ifdef EMULATED
    extern const Variant EMULATED;
    compare("emulated", &EMULATED);
#else
    if (count > 1)
        for (int i = 1; i < count; i++) print_digest(arguments[i]);
    else
        for (int i = 0; variant_name(i); i++) compare(variant_name(i), find_variant(variant_name(i)));
#endif
    return 0;
}

// The AMX intrinsics that arch/amx.c uses, in plain C after Intel's descriptions. It follows emulate.h.
// Where the processor would fault, the program ends. It also ends if the tiles are not released, or never
// used.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAULT_IF(condition) (void)((condition) && (fputs("AMX: " #condition "\n", stderr), _Exit(1), 0))

enum { AMX_TILES = 8, AMX_ROWS = 16, AMX_ROW_BYTES = 64 };

typedef struct {
    int rows, row_bytes;
    uint8_t data[AMX_ROWS][AMX_ROW_BYTES];
} AmxTile;

static _Thread_local AmxTile amx_tiles[AMX_TILES];
static _Thread_local int amx_palette;
static long amx_products;

static void amx_release(void) { amx_palette = 0; }

static void amx_configure(const void *memory) {
    const uint8_t *bytes = memory;
    int never_released = amx_palette;
    FAULT_IF(never_released);
    amx_palette = bytes[0];
    FAULT_IF(amx_palette > 1);
    if (!amx_palette) return;
    // Byte 1 is the row at which an interrupted load resumes. The others are reserved.
    for (int i = 1; i < 64; i++) FAULT_IF(bytes[i] && (i < 16 || (i >= 32 && i < 48) || i >= 56));
    for (int i = 0; i < AMX_TILES; i++) {
        AmxTile *tile = &amx_tiles[i];
        *tile = (AmxTile){.rows = bytes[48 + i], .row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8};
        FAULT_IF(tile->rows > AMX_ROWS || tile->row_bytes > AMX_ROW_BYTES);
        FAULT_IF(!tile->rows != !tile->row_bytes);
    }
}

static AmxTile *amx_tile(int number) {
    FAULT_IF(!amx_palette || number >= AMX_TILES || !amx_tiles[number].rows);
    FAULT_IF(amx_tiles[number].row_bytes % 4);
    return &amx_tiles[number];
}

static void amx_zero(int number) { memset(amx_tile(number)->data, 0, AMX_ROWS * AMX_ROW_BYTES); }

static void amx_load(int number, const void *base, long stride) {
    AmxTile *tile = amx_tile(number);
    amx_zero(number);
    for (int row = 0; row < tile->rows; row++)
        memcpy(tile->data[row], (const char *)base + row * stride, tile->row_bytes);
}

static void amx_store(int number, void *base, long stride) {
    AmxTile *tile = amx_tile(number);
    for (int row = 0; row < tile->rows; row++)
        memcpy((char *)base + row * stride, tile->data[row], tile->row_bytes);
}

// TDPBSUD: signed bytes times unsigned bytes, summed in 32 bits that wrap.
static void amx_multiply(int sums, int signed_bytes, int unsigned_bytes) {
    AmxTile *c = amx_tile(sums), *a = amx_tile(signed_bytes), *b = amx_tile(unsigned_bytes);
    FAULT_IF(c == a || c == b || a == b);
    FAULT_IF(c->rows != a->rows || c->row_bytes != b->row_bytes || a->row_bytes != 4 * b->rows);
    for (int m = 0; m < c->rows; m++)
        for (int n = 0; n < c->row_bytes; n += 4) {
            uint32_t sum;
            memcpy(&sum, &c->data[m][n], 4);
            for (int k = 0; k < a->row_bytes; k++) sum += (int8_t)a->data[m][k] * b->data[k / 4][n + k % 4];
            memcpy(&c->data[m][n], &sum, 4);
        }
    amx_products++;
}

__attribute__((destructor)) static void amx_check_at_exit(void) {
    int never_released = amx_palette;
    FAULT_IF(never_released);
    FAULT_IF(!amx_products);
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig amx_configure
#define _tile_release amx_release
#define _tile_zero amx_zero
#define _tile_loadd amx_load
#define _tile_stored amx_store
#define _tile_dpbsud amx_multiply

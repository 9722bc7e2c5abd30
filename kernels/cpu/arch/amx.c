// Intel's AMX: Xeons since Sapphire Rapids.
//
// One instruction multiplies up to 16 rows by 16 outputs over a chunk of inputs. It takes the activations and
// the int8 codes as they are stored. Its registers are called tiles too, and are named by literal numbers.
#include <immintrin.h>

#define VARIANT amx_variant
#define TARGET      \
    __attribute__(( \
        target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c,amx-tile,amx-int8" EVEX512)))
#define MATRIX_ROWS 5
#include "avx512_vnni.h"

#define LEFT_DOTS 0  // left and right are the halves of a panel
#define RIGHT_DOTS 1
#define ACTIVATIONS 2
#define LEFT_CODES 3
#define RIGHT_CODES 4

enum { MAX_HEIGHT = 16, LINE = 4 * PANEL };  // a line is the bytes of four inputs of a panel, in int8

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

// GCC's intrinsics do not declare all the memory that they read, so it could delay or drop the writes to it.
INLINE void finish_writes(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

INLINE void configure_tiles(Size height) {
    TileShapes shapes = {.palette = 1};
    for (int tile = LEFT_DOTS; tile <= RIGHT_CODES; tile++) {
        shapes.row_bytes[tile] = VECTOR_BYTES;
        shapes.rows[tile] = tile < LEFT_CODES ? height : CHUNK / 4;
    }
    finish_writes(&shapes);
    _tile_loadconfig(&shapes);
}

// AMX has no 4-bit product, so a group's codes are spread into the layout of int8, once for all rows.
INLINE void unpack(const Group *group, uint8_t *codes) {
    for (Size line = 0; line < group->chunks * CHUNK / 8; line++)
        UNROLLED (v, LINE / VECTOR_BYTES) {
            Bytes both = load(group->codes + line * LINE + v * VECTOR_BYTES);
            Bytes early = both & 15, late = (Bytes)((Ints)both >> 4) & 15;
            memcpy(codes + 2 * line * LINE + v * VECTOR_BYTES, &early, VECTOR_BYTES);
            memcpy(codes + (2 * line + 1) * LINE + v * VECTOR_BYTES, &late, VECTOR_BYTES);
        }
    finish_writes(codes);
}

// The integer sums of a group, for the configured number of rows from `row` on.
INLINE void multiply_tile(const Group *group, Prefetcher *ahead, const uint8_t *codes, Size row,
                          int32_t dots[][PANEL], const Format format) {
    _tile_zero(LEFT_DOTS);
    _tile_zero(RIGHT_DOTS);
    for (Size chunk = 0; chunk < group->chunks; chunk++, codes += CHUNK * PANEL) {
        ROLLED (i, CHUNK, 32 / format) prefetch(ahead, LINE);
        _tile_loadd(ACTIVATIONS, group->x + (chunk * group->block_rows + row) * CHUNK, CHUNK);
        _tile_loadd(LEFT_CODES, codes, LINE);
        _tile_dpbsud(LEFT_DOTS, ACTIVATIONS, LEFT_CODES);
        _tile_loadd(RIGHT_CODES, codes + VECTOR_BYTES, LINE);
        _tile_dpbsud(RIGHT_DOTS, ACTIVATIONS, RIGHT_CODES);
    }
    _tile_stored(LEFT_DOTS, dots[0], sizeof dots[0]);
    _tile_stored(RIGHT_DOTS, dots[0] + WIDTH, sizeof dots[0]);
}

// The tiles are configured and released for each panel. The threads are ONNX Runtime's, so between two panels
// another library may give the tiles other shapes.
INLINE void matrix_tiles(const Block *block, const Weights *weights, Size panel, float sums[][PANEL],
                         const Format format) {
    _Alignas(64) uint8_t unpacked[MAX_GROUP * PANEL];
    _Alignas(64) int32_t dots[MAX_HEIGHT][PANEL];
    Size tiles = divide_up(block->rows, MAX_HEIGHT), height = divide_up(block->rows, tiles);
    configure_tiles(height);
    for (Size index = 0; index < weights->depth / weights->group; index++) {
        Group group = group_at(block, weights, panel, index, format);
        Prefetcher ahead = prefetcher_for(group.codes, weights->group * format / 32, LINE, tiles);
        if (format == INT4) unpack(&group, unpacked);
        for (Size row = 0; row < block->rows; row += height) {
            // All tiles have one height, so the last may start early and repeat rows, which are then skipped.
            Size first = smaller(row, block->rows - height);
            multiply_tile(&group, &ahead, format == INT4 ? unpacked : group.codes, first, dots, format);
            for (Size r = row; r < first + height; r++)
                UNROLLED (v, PANEL / WIDTH)
                    add_scaled(&group, sums, r, v * WIDTH, (Ints)load(&dots[r - first][v * WIDTH]), format);
        }
    }
    _tile_release();
}

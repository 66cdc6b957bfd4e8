/* Made by `memplan build` for x86_64-unknown-linux-gnu (x86-64-v3). */

#ifndef MEMPLAN_net_H
#define MEMPLAN_net_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NET_ARENA_BYTES 25600
#define NET_ARENA_ALIGNMENT 64

/* in0: float32[?][4] */
#define NET_INPUT_0_MAX_COUNT 16384
#define NET_INPUT_0_MAX_SHAPE {4096, 4}

/* in1: float32[4][64] */
#define NET_INPUT_1_COUNT 256
#define NET_INPUT_1_SHAPE {4, 64}

/* out0: float32[?][4] */

/* Gives 0 on success, and else a status for net_error. The arena has
   NET_ARENA_BYTES bytes at a multiple of NET_ARENA_ALIGNMENT, and keeps
   nothing between calls. Arrays are row-major. Neither the arena nor a result may
   overlap anything else. */
int net_run(
    void *arena,
    const float *in0,
    size_t in0_dim0,
    const float *in1,
    float *out0);

/* The sizes that the results have for such inputs. It gives a status too. */
int net_result_sizes(
    size_t in0_dim0,
    size_t *out0_dim0);

static inline const char *net_error(int status) {
    switch (status) {
    case 0: return "success";
    case 1: return "sources/layer.mlir:17:3: expected a size of at least 0 in dimension 0 of %8, got ?";
    case 2: return "sources/layer.mlir:17:3: the size of %8 overflows an index";
    case 3: return "sources/layer.mlir:17:3: %8 is out of bounds: it spans bytes ? to ? of ?";
    case 4: return "sources/layer.mlir:17:3: expected a loop with a positive step";
    case 5: return "sources/layer.mlir:12:3: expected a size of at least 0 in dimension 0 of %3, got ?";
    case 6: return "sources/layer.mlir:12:3: the slice %3 is out of bounds: it spans 0 to ? in dimension 0, of size 96";
    case 7: return "sources/layer.mlir:12:3: the slice %3 is out of bounds: it spans ? to ? in dimension 0, of size ?";
    case 8: return "expected dimension 0 of argument 0 to be at least 1";
    case 9: return "expected dimension 0 of argument 0 to be at most 4096";
    case 10: return "the size of argument 0 overflows an index";
    case 11: return "the pointer to argument 0 is null";
    case 12: return "the pointer to argument 1 is null";
    case 13: return "expected dimension 0 of result 0 to be at least 0";
    case 14: return "the size of result 0 overflows an index";
    case 15: return "the pointer to result 0 is null";
    case 16: return "the pointer to the arena is null";
    case 17: return "the arena is not aligned to 64 bytes";
    case 18: return "the pointer to the size of a result is null";
    default: return "unknown status";
    }
}

#ifdef __cplusplus
}
#endif
#endif

/* Runs a built model that has one input and one result of floats, on a file of raw floats.
 *
 *     memplan build tests/models/resnet.mlir --name net -o build
 *     cc -Wall -Werror -Ibuild examples/c/main.c build/net.o -lm -o build/net
 *     build/net input.bin
 */
#include <stdio.h>

#include "net.h"

static _Alignas(NET_ARENA_ALIGNMENT) unsigned char arena[NET_ARENA_BYTES];
static float input[NET_INPUT_0_COUNT];
static float result[NET_RESULT_0_COUNT];

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file) {
        fprintf(stderr, "usage: %s FILE, which holds %d floats\n", argv[0], NET_INPUT_0_COUNT);
        return 2;
    }
    size_t count = fread(input, sizeof(float), NET_INPUT_0_COUNT, file);
    fclose(file);
    if (count != NET_INPUT_0_COUNT) {
        fprintf(stderr, "%s: expected %d floats, got %zu\n", argv[1], NET_INPUT_0_COUNT, count);
        return 2;
    }

    int status = net_run(arena, input, result);
    if (status != 0) {
        fprintf(stderr, "%s\n", net_error(status));
        return 1;
    }
    for (size_t i = 0; i < NET_RESULT_0_COUNT; i++) {
        printf("%.9g\n", result[i]);
    }
    return 0;
}

/* Calls the model on a ramp, and prints its first result. */
#include <stdio.h>

#include "net.h"

static _Alignas(NET_ARENA_ALIGNMENT) unsigned char arena[NET_ARENA_BYTES + 1];
static int8_t input[NET_INPUT_0_COUNT], result[NET_RESULT_0_COUNT];

int main(void) {
    for (int n = 0; n < NET_INPUT_0_COUNT; n++) input[n] = (int8_t)(n % 251 - 125);
    int status = net_run(arena, input, result);
    if (status) return puts(net_error(status)), 1;
    for (int n = 0; n < NET_RESULT_0_COUNT; n++) {
        float real = (result[n] - NET_RESULT_0_ZERO_POINT) * NET_RESULT_0_SCALE;
        printf("result %d: %d (%.3f)\n", n, result[n], real);
    }
    return 0;
}

/* Counts instructions with the FPGA's counter. Under `-icount shift=6`, each takes 64 ns. */
#include <stdint.h>

uint32_t instructions(void) {
    return (uint64_t)*(volatile uint32_t *)COUNTER * (1000 / COUNTER_MHZ) / 64;
}

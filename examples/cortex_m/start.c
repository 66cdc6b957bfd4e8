/* Start-up for QEMU's MPS2 and MPS3 boards. */
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

extern char stack_top[], end[];
extern void _start(void);

void reset(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* the FPU and Helium */
    __asm__ volatile("dsb; isb");
#endif
    _start();
}

/* newlib's own refuses a heap above the stack, which QEMU puts in another memory on MPS3. */
void *_sbrk(ptrdiff_t bytes) {
    static char *top = end;
    return (top += bytes) - bytes;
}

static void fault(void) { exit(3); }

__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault};

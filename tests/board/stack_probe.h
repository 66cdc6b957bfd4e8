/* Measures the stack that a statement uses: fills the unused stack with a pattern, runs the
   statement, and finds the lowest word that changed. Expand it in a function that is no leaf. */
#include <stdint.h>

#if defined(__x86_64__)
#define READ_STACK_POINTER "mov %%rsp, %0"
#elif defined(__i386__)
#define READ_STACK_POINTER "mov %%esp, %0"
#elif defined(__riscv)
#define READ_STACK_POINTER "mv %0, sp"
#else
#define READ_STACK_POINTER "mov %0, sp"
#endif

/* On x86 a caller pushes arguments below its own frame. They are no part of the callee's stack. */
#if defined(__x86_64__) || defined(__i386__)
#define PUSHED_BYTES(argument_count) (8 * (argument_count) + 16)
#else
#define PUSHED_BYTES(argument_count) 0
#endif

#define STACK_PATTERN 0xdeadbeef

/* Raises max_bytes to the bytes that the statement uses, of which it can see 4 * word_count. */
#define MEASURE_STACK(max_bytes, word_count, statement)                          \
    do {                                                                         \
        volatile uint32_t *top;                                                  \
        int depth = (word_count);                                                \
        __asm__ volatile(READ_STACK_POINTER : "=r"(top) : : "memory");           \
        for (int index = 1; index <= depth; index++) top[-index] = STACK_PATTERN; \
        statement;                                                               \
        __asm__ volatile("" : : : "memory");                                     \
        while (depth && top[-depth] == STACK_PATTERN) depth--;                   \
        if (4u * depth > (max_bytes)) (max_bytes) = 4u * depth;                  \
    } while (0)

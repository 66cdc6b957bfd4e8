/* What picolibc needs to run a bare-metal RISC-V program under qemu-user. */
int main(void);

static long call(long number, long first, long second, long third) {
    register long a0 __asm__("a0") = first, a1 __asm__("a1") = second, a2 __asm__("a2") = third;
    register long a7 __asm__("a7") = number;
    __asm__ volatile("ecall" : "+r"(a0) : "r"(a1), "r"(a2), "r"(a7) : "memory");
    return a0;
}

long write(int file, const void *bytes, unsigned long count) {
    return call(64, file, (long)bytes, count);
}

void run(void) { call(93, main(), 0, 0); }

/* The C library keeps errno at the thread pointer. */
char thread_storage[256];
__asm__(".globl _start\n_start:\n.option push\n.option norelax\n"
        "la gp, __global_pointer$\n.option pop\nla tp, thread_storage\ncall run");

/* CODE and DATA come from the command line: the board's boot memory, and a large RAM. */
SECTIONS {
    .vectors CODE : { KEEP(*(.vectors)) }
    .text : { *(.text*) KEEP(*(.init)) KEEP(*(.fini)) }
    .ARM.exidx : { __exidx_start = .; *(.ARM.exidx*) __exidx_end = .; }
    .rodata DATA : { *(.rodata*) }
    .init_array : { __init_array_start = .; KEEP(*(.init_array*)) __init_array_end = .; }
    .data : { *(.data*) }
    .bss : { __bss_start__ = .; *(.bss*) *(COMMON) __bss_end__ = .; }
    end = ALIGN(16); __end__ = end;
    stack_top = end + 0x80000; __stack = stack_top;
}

cmake_minimum_required(VERSION 3.20)
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_C_FLAGS "-mcpu=cortex-m4 -mthumb -mfpu=fpv4-sp-d16 -mfloat-abi=hard -O2")
project(firmware C)

add_custom_command(
  OUTPUT net/net.o net/net.h
  COMMAND memplan build ${MODEL} -o net --target thumbv7em-none-eabihf --cpu cortex-m4
  DEPENDS ${MODEL} VERBATIM)
add_executable(firmware main.c start.c net/net.o net/net.h)
target_include_directories(firmware PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/net)

# For QEMU's MPS2 board, with output through semihosting.
target_link_libraries(firmware m)
target_link_options(firmware PRIVATE --specs=rdimon.specs -T${CMAKE_CURRENT_SOURCE_DIR}/board.ld
  LINKER:--defsym=CODE=0,--defsym=DATA=0x21000000,--gc-sections)

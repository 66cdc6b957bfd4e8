#!/bin/sh
# From a model with one int8 input and one int8 result to an image that runs on an emulated
# Cortex-M4. Needs cmake, make, gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
set -eu
here=$(dirname "$0")
model=$(realpath "${1:-$here/model.tflite}")
folder=${2:-build/cortex_m}
cmake -S "$here" -B "$folder" -DMODEL="$model" >/dev/null
cmake --build "$folder"
qemu-system-arm -M mps2-an386 -display none -semihosting -kernel "$folder/firmware"

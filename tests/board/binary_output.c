/* Windows would put a carriage return before each byte 10 that a test writes. */
#include <fcntl.h>
#include <io.h>

__attribute__((constructor)) static void binary_output(void) { _setmode(1, _O_BINARY); }

/* Tells the program's own resident pages from those of the other files that it maps. */
#pragma once

#include <stdint.h>

/* The bytes of the program's and its libraries' files that are resident, given an open
 * /proc/self/pagemap. 0 if that cannot be read. */
int64_t resident_code_bytes(int pagemap);

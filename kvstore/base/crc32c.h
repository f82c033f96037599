#pragma once

#include <stddef.h>
#include <stdint.h>

/* CRC-32C (Castagnoli). Start with 0, and pass each result on to the next part. */
uint32_t crc32c(uint32_t crc, const void *bytes, size_t count);

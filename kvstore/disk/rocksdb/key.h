/* Keys in RocksDB. All formats use a u32 and a u64, big-endian so that they sort as numbers. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { KEY_BYTES = 12 };

typedef struct disk_key {
    char bytes[KEY_BYTES];
} disk_key;

static inline disk_key key_of(uint32_t major, uint64_t minor)
{
    disk_key key;
    major = htobe32(major);
    minor = htobe64(minor);
    memcpy(key.bytes, &major, sizeof major);
    memcpy(key.bytes + sizeof major, &minor, sizeof minor);
    return key;
}

static inline bool parse_key(const char *key, size_t size, uint32_t *major, uint64_t *minor)
{
    if (size != KEY_BYTES) return false;
    memcpy(major, key, sizeof *major);
    memcpy(minor, key + sizeof *major, sizeof *minor);
    *major = be32toh(*major);
    *minor = be64toh(*minor);
    return true;
}

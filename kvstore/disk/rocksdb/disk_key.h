/* A row's key in RocksDB. disk.h has its layout. */
#pragma once

#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { KEY_BYTES = 12 };

typedef struct disk_key {
    char bytes[KEY_BYTES];
} disk_key;

static inline disk_key key_of(uint32_t table, uint64_t hash)
{
    disk_key key;
    table = htobe32(table);
    hash = htobe64(hash);
    memcpy(key.bytes, &table, sizeof table);
    memcpy(key.bytes + sizeof table, &hash, sizeof hash);
    return key;
}

static inline bool parse_key(const char *key, size_t size, uint32_t *table, uint64_t *hash)
{
    if (size != KEY_BYTES) return false;
    memcpy(table, key, sizeof *table);
    memcpy(hash, key + sizeof *table, sizeof *hash);
    *table = be32toh(*table);
    *hash = be64toh(*hash);
    return true;
}

/* A run: the rows of one spill or one collection, in a blob. They have consecutive addresses, and
 * lie in sections, each of one table and one size.
 *
 *     row   | CRC of the rest, 4 bytes | table, 4 bytes | hash, 8 bytes | record |
 */
#pragma once

#include "kvstore/base/bitmap.h"
#include "kvstore/disk/rocksdb/blobs.h"
#include "kvstore/row/record.h"

typedef struct __attribute__((packed, aligned(4))) stored_row {
    uint32_t crc, table;
    uint64_t hash;
} stored_row;

static inline row_record *stored_record(const stored_row *row)
{
    return (row_record *)(row + 1);
}

static inline uint32_t stored_size(const row_shape *shape, bool has_vector)
{
    return (uint32_t)(sizeof(stored_row) + record_size(shape, has_vector));
}

/* Sets the checksum of a row of `size` bytes. */
void stored_row_seal(stored_row *row, size_t size);

/* Whether the bytes are a whole row of that table and shape. */
bool stored_row_is_valid(const stored_row *row, size_t size, uint32_t table,
                         const row_shape *shape);

typedef struct run_section {
    uint32_t table, row_bytes;
    uint32_t first, rows; /* places in the run */
    uint64_t offset;
} run_section;

static inline uint64_t section_key(const run_section *section)
{
    return (uint64_t)section->table << 32 | section->row_bytes;
}

/* The bitmaps and the counts of bytes change, under their owner's lock. */
typedef struct run {
    blob *file;
    uint32_t number; /* the blob's */
    uint64_t first_address;
    uint64_t age; /* the first address that its oldest spill had. Collection keeps it */
    uint32_t rows, section_count;
    run_section *sections; /* by section_key */
    uint64_t *live;     /* the rows that are the newest version. A reader may lack both bitmaps */
    uint64_t *resident; /* the live rows that are in memory too. NULL if there never were any */
    uint64_t live_bytes, resident_bytes;
    bool sealed; /* no row will become live any more */

    /* For a cut. The bitmaps have the bits that `live` and `resident` have lost since. */
    uint32_t epoch;
    uint64_t *was_live, *was_resident;
} run;

/* How many of the section's rows have their bit set. The bitmap may be NULL. */
uint32_t section_count_bits(const run_section *section, const uint64_t *bitmap);

/* Lays the next section out. `sections` must have room for it. */
void run_add_section(run *self, uint32_t table, uint32_t row_bytes, uint32_t rows);
void run_free(run *self);

/* Give the run its bitmaps for a cut, and take them away. */
status run_watch(run *self);
void run_unwatch(run *self);

uint64_t run_bytes(const run *self);
size_t run_memory_bytes(const run *self);
const run_section *run_section_at(const run *self, uint32_t place);

/* Reads and checks one row of a section. */
status section_read(const blob *file, const run_section *section, const row_shape *shapes,
                    uint32_t place, stored_row *row);

/* Visits in order the rows of a section whose bits are set in `chosen`, and reads few others. */
typedef status (*run_visitor)(void *context, uint32_t place, const stored_row *row);
status run_scan(const run *self, const run_section *section, const uint64_t *chosen,
                const row_shape *shapes, buffer *scratch, run_visitor visit, void *context);

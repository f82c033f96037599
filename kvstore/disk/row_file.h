/* A row file: the rows of one spill or one collection. They have consecutive addresses, and lie in
 * sections, each of one table and one size. It never changes, and is counted.
 *
 *     row   | CRC of the rest, 4 bytes | table, 4 bytes | hash, 8 bytes | record |
 */
#pragma once

#include "kvstore/base/bitmap.h"
#include "kvstore/disk/rocksdb/data_file.h"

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

typedef struct row_section {
    uint32_t table, row_bytes;
    uint32_t first, rows; /* places in the file */
    uint64_t offset;
} row_section;

static inline uint64_t section_key(uint32_t table, uint32_t row_bytes)
{
    return (uint64_t)table << 32 | row_bytes;
}

typedef struct row_file {
    atomic_uint references;
    data_file *data;
    uint64_t first_address;
    uint64_t age; /* the first address that its oldest spill had. Collection keeps it */
    uint32_t rows, section_count;
    row_section *sections; /* by section_key */
} row_file;

row_file *row_file_retain(row_file *self);
void row_file_release(row_file *self);

/* For a file that is being made. `sections` must have room for one more. */
void row_file_add_section(row_file *self, uint32_t table, uint32_t row_bytes, uint32_t rows);

uint64_t row_file_bytes(const row_file *self);
const row_section *row_file_section_at(const row_file *self, uint32_t place);

/* Reads the table's row at that address, or leaves the read in `ring`, which may be NULL. */
status row_file_read(const row_file *self, uint64_t address, uint32_t table, stored_row *row,
                     read_ring *ring);

/* Checks that the row from that address is whole, and is that key's. */
status row_file_check(const row_file *self, const row_shape *shapes, uint64_t address,
                      uint64_t hash, const stored_row *row);

/* A damaged row comes as NULL, with the message set. Return STATUS_CORRUPT to stop at it. */
typedef status (*scan_visitor)(void *context, const row_section *section, uint32_t place,
                               const stored_row *row);

/* Visits in order the rows whose bits are set in `chosen`, and reads few others. `only` is one
 * section, or NULL for all. */
status row_file_scan(const row_file *self, const row_section *only, const uint64_t *chosen,
                     const row_shape *shapes, scan_visitor visit, void *context);

/* Set `files`, and zero the rest. */
typedef struct row_file_writer {
    file_store *files;
    data_writer *out; /* from the first row on */
    row_file made;
    buffer sections;
} row_file_writer;

/* Takes sealed rows, in the order of their section_keys. */
status row_file_append(row_file_writer *self, const stored_row *row, uint32_t size);

/* Call it whatever the result so far. Gives NULL if there were no rows. */
status row_file_end(row_file_writer *self, status so_far, uint64_t first_address, uint64_t age,
                    row_file **written);

/* Any bytes, read as an index segment or as a run, are refused or give what they say. The blob is
 * the input itself: this file stands in for the calls that would reach RocksDB. */
#include "kvstore/base/crc32c.h"
#include "kvstore/disk/run.h"
#include "kvstore/disk/segment.h"
#include "tests/fuzz/fuzz.h"

enum { TABLES = 5, MOST_BLOCKS = 20 };

static struct {
    _Alignas(index_block) char bytes[MOST_BLOCKS * sizeof(index_block)];
    size_t size;
} given;

uint64_t __wrap_blob_bytes(const blob *self)
{
    (void)self;
    return given.size;
}

status __wrap_blob_damaged(const blob *self, const char *what)
{
    (void)self;
    return FAIL(STATUS_CORRUPT, "%s", what);
}

status __wrap_blob_read(const blob *self, uint64_t offset, size_t count, void *out)
{
    (void)self;
    REQUIRE(offset <= given.size && count <= given.size - offset);
    memcpy(out, given.bytes + offset, count);
    return STATUS_OK;
}

static void check_entries(const segment *opened)
{
    static segment_cursor cursor;
    key_filter filter = {0};
    uint64_t count = 0, address;
    REQUIRE(segment_build_filter(opened, 8, &filter) == STATUS_OK);
    REQUIRE(cursor_seek(&cursor, opened, 0, 0) == STATUS_OK);
    for (; cursor.entry; count++) {
        index_entry entry = *cursor.entry;
        REQUIRE(entry.table < TABLES &&
                filter_may_hold(&filter, filter_key(entry.table, entry.hash)));
        REQUIRE(segment_find(opened, entry.table, entry.hash, &address) == STATUS_OK);
        REQUIRE(address == entry.address && cursor_next(&cursor) == STATUS_OK);
    }
    REQUIRE(count == opened->entry_count);
    slab_free(&filter.memory);
}

static void read_as_segment(void)
{
    segment *opened;
    status result = segment_open(NULL, TABLES, &opened);
    REQUIRE(result == STATUS_OK || result == STATUS_CORRUPT);
    if (result == STATUS_OK && given.size) check_entries(opened);
    segment_free(opened);
}

static status check_row(void *section, uint32_t place, const stored_row *row)
{
    size_t size = ((const run_section *)section)->row_bytes;
    REQUIRE(memcmp((const char *)row, given.bytes + place * size, size) == 0 && row->table == 0);
    REQUIRE((record_weights(stored_record(row)) != NULL) ==
            (size > sizeof *row + sizeof(row_record)));
    return STATUS_OK;
}

static void read_as_run(bool has_vector, bool mended)
{
    static const row_shape shape = {3, DTYPE_FP32, 0};
    static uint64_t chosen[sizeof given.bytes / 64];
    run_section section = {.row_bytes = stored_size(&shape, has_vector)};
    section.rows = (uint32_t)(given.size / section.row_bytes);
    for (uint32_t place = 0; mended && place < section.rows; place++)
        stored_row_seal((stored_row *)(given.bytes + place * section.row_bytes), section.row_bytes);
    memcpy(chosen, given.bytes, sizeof chosen);
    buffer scratch = {0};
    status result = run_scan(&(run){0}, &section, chosen, &shape, &scratch, check_row, &section);
    REQUIRE(result == STATUS_OK || result == STATUS_CORRUPT);
    buffer_free(&scratch);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > sizeof given.bytes) return 0;
    /* Also with the right checksums, or no mutation would get past them. */
    for (int pass = 0; pass < 4; pass++) {
        memset(given.bytes, 0, sizeof given.bytes);
        memcpy(given.bytes, data, given.size = size);
        index_block *blocks = (index_block *)given.bytes;
        for (size_t i = 0; pass && i < size / sizeof *blocks; i++)
            blocks[i].crc = crc32c(0, &blocks[i], offsetof(index_block, crc));
        if (pass < 2) read_as_segment();
        read_as_run(pass % 2, pass >= 2);
    }
    return 0;
}

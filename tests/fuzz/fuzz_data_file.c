/* Any bytes, read as an index file or as a row file, are refused or give what they say. The data
 * file is the input itself: the calls that would reach the disk are replaced. */
#include "kvstore/base/crc32c.h"
#include "kvstore/disk/index_file.h"
#include "kvstore/disk/row_file.h"
#include "tests/fuzz/fuzz.h"

enum { TABLES = 5, MOST_BLOCKS = 20 };

static struct {
    _Alignas(index_block) char bytes[MOST_BLOCKS * sizeof(index_block)];
    size_t size;
} given;

static data_file file = {.references = 1};

status __wrap_data_file_damaged(data_file *self, const char *what)
{
    (void)self;
    return FAIL(STATUS_CORRUPT, "%s", what);
}

status __wrap_data_file_read(data_file *self, uint64_t offset, size_t count, void *out)
{
    (void)self;
    REQUIRE(offset <= given.size && count <= given.size - offset);
    memcpy(out, given.bytes + offset, count);
    return STATUS_OK;
}

status __wrap_data_file_queue_read(data_file *self, uint64_t offset, size_t count, void *out,
                                   read_ring *ring)
{
    (void)ring;
    return __wrap_data_file_read(self, offset, count, out);
}

static void check_entries(const index_file *opened)
{
    static index_cursor cursor;
    index_file *filtered;
    uint64_t count = 0;
    REQUIRE(index_file_refilter(opened, 8, &filtered) == STATUS_OK);
    REQUIRE(cursor_seek(&cursor, opened, 0, 0) == STATUS_OK);
    for (; cursor.entry; count++) {
        index_entry entry = *cursor.entry;
        uint64_t address = NO_ADDRESS;
        REQUIRE(entry.table < TABLES);
        REQUIRE(index_file_find(filtered, entry.table, &entry.hash, 1, &address) == STATUS_OK);
        REQUIRE(address == entry.address && cursor_next(&cursor) == STATUS_OK);
    }
    REQUIRE(count == opened->entry_count);
    index_file_release(filtered);
}

static void read_as_index(void)
{
    index_file *opened;
    status result = index_file_open(&file, TABLES, &opened);
    REQUIRE(result == STATUS_OK || result == STATUS_CORRUPT);
    if (result == STATUS_OK) check_entries(opened);
    index_file_release(opened);
}

static status check_row(void *visited, const row_section *section, uint32_t place,
                        const stored_row *row)
{
    size_t size = section->row_bytes;
    ++*(uint32_t *)visited;
    if (!row) return STATUS_OK;
    REQUIRE(memcmp((const char *)row, given.bytes + place * size, size) == 0 && row->table == 0);
    REQUIRE((record_weights(stored_record(row)) != NULL) ==
            (size > sizeof *row + sizeof(row_record)));
    return STATUS_OK;
}

static void read_as_rows(bool has_vector, bool mended)
{
    static const row_shape shape = {3, DTYPE_FP32, 0};
    static uint64_t chosen[sizeof given.bytes / 64];
    row_section section = {.row_bytes = stored_size(&shape, has_vector)};
    section.rows = (uint32_t)(given.size / section.row_bytes);
    for (uint32_t place = 0; mended && place < section.rows; place++)
        stored_row_seal((stored_row *)(given.bytes + place * section.row_bytes), section.row_bytes);
    memcpy(chosen, given.bytes, sizeof chosen);
    uint32_t visited = 0;
    row_file rows = {.data = &file, .rows = section.rows, .section_count = 1, &section};
    REQUIRE(row_file_scan(&rows, NULL, chosen, &shape, check_row, &visited) == STATUS_OK);
    REQUIRE(visited == bits_between(chosen, 0, section.rows));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > sizeof given.bytes) return 0;
    /* Also with the right checksums, or no mutation would get past them. */
    for (int pass = 0; pass < 4; pass++) {
        memset(given.bytes, 0, sizeof given.bytes);
        memcpy(given.bytes, data, file.bytes = given.size = size);
        index_block *blocks = (index_block *)given.bytes;
        for (size_t i = 0; pass && i < size / sizeof *blocks; i++)
            blocks[i].crc = crc32c(0, &blocks[i], offsetof(index_block, crc));
        if (pass < 2) read_as_index();
        read_as_rows(pass % 2, pass >= 2);
    }
    return 0;
}

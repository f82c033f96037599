/* A directory is refused, or every row that it lists has a section and an address of its own. */
#include "kvstore/disk/directory.h"
#include "tests/fuzz/fuzz.h"

/* Those of the stored sample, whose directory is the seed. */
static const row_shape shapes[] = {{3, DTYPE_FP32, 0},
                                   {3, DTYPE_FP16, 3},
                                   {3, DTYPE_BF16, 0},
                                   {3, DTYPE_FP32, 6},
                                   {3, DTYPE_FP16, 3}};

static void check_file(const row_file *rows, const row_marks *marks)
{
    uint64_t offset = 0, live = 0;
    for (uint32_t place = 0; place < rows->rows; place++) {
        const row_section *section = row_file_section_at(rows, place);
        REQUIRE(section->table < COUNT_OF(shapes) && place - section->first < section->rows);
        REQUIRE(section->row_bytes <= stored_size(&shapes[section->table], true));
        REQUIRE(section->offset + (uint64_t)(place - section->first) * section->row_bytes ==
                offset);
        REQUIRE(bit_at(marks->live, place) || !bit_at(marks->resident, place));
        offset += section->row_bytes;
        live += bit_at(marks->live, place);
    }
    for (uint32_t i = 0; i < rows->section_count; i++)
        live -= bits_between(marks->live, rows->sections[i].first, rows->sections[i].rows);
    REQUIRE(rows->rows && offset == row_file_bytes(rows) && !live);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    directory listed;
    status result =
        directory_decode(data, size, &(disk_tables){COUNT_OF(shapes), .shapes = shapes}, &listed);
    REQUIRE(result == STATUS_OK || result == STATUS_CORRUPT);
    uint64_t end = 1;
    for (uint32_t i = 0; result == STATUS_OK && i < listed.file_count; i++) {
        const row_file *rows = listed.files[i].file;
        check_file(rows, &listed.marks[i]);
        REQUIRE(rows->first_address >= end);
        end = rows->first_address + rows->rows;
        REQUIRE(end <= listed.next_address && end < UNWRITTEN);
    }
    for (uint32_t i = 0; result == STATUS_OK && listed.rules && i < listed.rules->count; i++) {
        uint32_t table = listed.rules->rules[i].table;
        REQUIRE(table < COUNT_OF(shapes));
        REQUIRE(listed.rules->first[table] <= i && i < listed.rules->first[table + 1]);
    }
    directory_free(&listed);
    return 0;
}

/* A directory is refused, or every row that it lists has a section and an address of its own. */
#include "kvstore/disk/directory.h"
#include "tests/fuzz/fuzz.h"

/* Those of the stored sample, whose directory is the seed. */
static const row_shape shapes[] = {{3, DTYPE_FP32, 0},
                                   {3, DTYPE_FP16, 3},
                                   {3, DTYPE_BF16, 0},
                                   {3, DTYPE_FP32, 6},
                                   {3, DTYPE_FP16, 3}};

static void check_run(const run *rows)
{
    uint64_t offset = 0, live = 0;
    for (uint32_t place = 0; place < rows->rows; place++) {
        const run_section *section = run_section_at(rows, place);
        REQUIRE(section->table < COUNT_OF(shapes) && place - section->first < section->rows);
        REQUIRE(section->row_bytes <= stored_size(&shapes[section->table], true));
        REQUIRE(section->offset + (uint64_t)(place - section->first) * section->row_bytes ==
                offset);
        REQUIRE(bit_at(rows->live, place) || !bit_at(rows->resident, place));
        offset += section->row_bytes;
        live += bit_at(rows->live, place);
    }
    for (uint32_t i = 0; i < rows->section_count; i++)
        live -= section_count_bits(&rows->sections[i], rows->live);
    REQUIRE(rows->rows && offset == run_bytes(rows) && !live);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    directory listed;
    status result = directory_decode(data, size, shapes, COUNT_OF(shapes), &listed);
    REQUIRE(result == STATUS_OK || result == STATUS_CORRUPT);
    uint64_t end = 1;
    for (uint32_t i = 0; result == STATUS_OK && i < listed.run_count; i++) {
        const run *rows = listed.runs[i].rows;
        check_run(rows);
        REQUIRE(rows->first_address >= end);
        end = rows->first_address + rows->rows;
        REQUIRE(end <= listed.next_address && end < TOMBSTONE);
    }
    for (uint32_t i = 0; result == STATUS_OK && i < listed.rules.retired_count; i++)
        REQUIRE(listed.rules.retired[i].table < COUNT_OF(shapes));
    directory_free(&listed);
    return 0;
}

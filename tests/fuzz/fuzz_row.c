/* A stored row that passes as valid can be judged, widened, loaded and saved within its bytes. */
#include "kvstore/memory/table.h"
#include "kvstore/row/half.h"
#include "tests/fuzz/fuzz.h"

/* An input is this, and then the row. */
typedef struct setting {
    uint8_t dim, type, state_vectors, unit;
    uint8_t ttl, min_count, min_l2, half_life;
    moment at;
} setting;

static void load_and_save(const row_shape *shape, const row_record *record, size_t size)
{
    row_shard *shard;
    row_meta *meta;
    REQUIRE(shard_create(1, 1, ALL_HASHES, &shard) == STATUS_OK);
    REQUIRE(shard_define_table(shard, 0, shape, (decay_rule){0}, 1) == STATUS_OK);
    REQUIRE(table_load(shard->tables, 7, record, &meta) == STATUS_OK);
    const row_set *set = table_set_of(shard->tables, record);
    row_record *again = malloc(size);
    REQUIRE(again);
    row_set_save(set, 1, again);
    again->flags |= record->flags & RECORD_RESIDENT;
    REQUIRE(memcmp((char *)again, (const char *)record, size) == 0);
    free(again);
    shard_destroy(shard);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    setting given;
    if (size < sizeof given) return 0;
    memcpy(&given, data, sizeof given);
    data += sizeof given, size -= sizeof given;
    uint32_t dim = given.dim + 1;
    row_shape shape = {dim, (dtype)(given.type % 3), given.state_vectors % 3 * dim};
    if (!record_is_valid(&shape, data, size)) return 0;

    row_record *record = malloc(size);
    float *values = malloc(dim * sizeof *values);
    REQUIRE(record && values);
    memcpy(record, data, size);
    expiry_rule rule = {{given.ttl, given.min_count, given.min_l2},
                        {(time_unit)(given.unit % 2), given.half_life},
                        given.at};
    if (row_has_expired(&rule, &shape, &record->usage, record_weights(record)))
        REQUIRE(expiry_is_set(&rule.limits) && record->usage.last.step <= rule.at.step);
    if (record_weights(record)) widen_weights(record_weights(record), &shape, values);
    load_and_save(&shape, record, size);
    free(values);
    free(record);
    return 0;
}

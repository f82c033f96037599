#include "kvstore/cuda/transfer.h"

#include "kvstore/memory/capture.h"

enum { AHEAD = 16 };

static void copy_part(void *host, char *record_part, size_t bytes, bool to_record)
{
    memcpy(to_record ? record_part : host, to_record ? host : record_part, bytes);
}

static void copy_values(const row_shape *shape, char *weights, float *state, record_header *record,
                        bool to_record)
{
    char *body = (char *)(record + 1);
    copy_part(weights, body, shape->dim * dtype_size(shape->type), to_record);
    for (uint32_t part = 0; part < record_state_parts(shape); part++)
        copy_part(state + (size_t)part * shape->dim, body + record_state_offset(shape, part),
                  shape->dim * sizeof(float), to_record);
}

void device_record_fill(record_header *record, const row_shape *shape, const row_contents *row)
{
    copy_values(shape, row->weights, row->state, record, true);
}

static const row_set *set_of(const row_shard *shard, const char *record)
{
    return &shard->tables[((const record_header *)record)->table].sets[SET_ADMITTED];
}

static const char *next_record(const row_shard *shard, const char *record, bool headers_only)
{
    return record + (headers_only ? sizeof(record_header)
                                  : device_record_bytes(&set_of(shard, record)->shape));
}

void shard_check_in(row_shard *shard, const char *records, size_t bytes, bool headers_only)
{
    const char *end = records + bytes, *ahead = records;
    for (size_t lead = 0; records < end;
         records = next_record(shard, records, headers_only), lead--) {
        for (; lead < AHEAD && ahead < end; ahead = next_record(shard, ahead, headers_only), lead++)
            index_prefetch(&set_of(shard, ahead)->index, ((const record_header *)ahead)->hash);
        record_header *record = (record_header *)records;
        const row_set *set = set_of(shard, records);
        uint32_t slot;
        row_set_find(set, &record->hash, 1, &slot);
        ASSERT(slot != NO_SLOT);
        if (shard->capture) capture_slots(shard, record->table, &slot, 1);
        row_meta *meta = &row_set_meta(set)[slot];
        meta->usage = record->usage;
        meta->dirty = true;
        if (headers_only) continue;
        meta->rowwise = record->rowwise;
        copy_values(&set->shape, row_set_weights(set, slot), row_set_state(set, slot), record,
                    false);
    }
}

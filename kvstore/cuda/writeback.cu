#include "kvstore/cuda/writeback.cuh"

status writeback_reserve(writeback *rows, work_queue *queue, uint32_t table_count, uint32_t room)
{
    rows->segments = 2 * table_count;
    rows->room = room;
    TRY(rows->spans.reserve(rows->segments));
    TRY(rows->device_spans.reserve(queue, rows->segments));
    TRY(rows->tally.reserve(queue, FIRST_SEGMENT + rows->segments));
    TRY(rows->choices.reserve(queue, room));
    return rows->list.reserve(queue, room);
}

status writeback_start(writeback *rows, work_queue *queue)
{
    rows->chosen = rows->listed = rows->first = rows->count = 0;
    return queue_fill(queue, rows->tally.data(), 0,
                      (FIRST_SEGMENT + rows->segments) * sizeof(counter));
}

KERNEL list_chosen(const choice *choices, uint32_t count, counter *cursors, uint32_t *list)
{
    if (thread_index() >= count) return;
    choice row = choices[thread_index()];
    if (row.sent) list[atomicAdd(&cursors[row.segment()], counter{1})] = row.slot;
}

status writeback_list(writeback *rows, work_queue *queue)
{
    const counter *tally = rows->host_tally.data();
    host_array<counter> starts;
    TRY(starts.reserve(rows->segments));
    rows->chosen = (uint32_t)MIN(tally[CHOSEN], (counter)rows->room);
    for (uint32_t segment = 0; segment < rows->segments; segment++) {
        starts.data()[segment] = rows->listed;
        rows->listed += (uint32_t)tally[FIRST_SEGMENT + segment];
    }
    if (rows->listed == 0) return STATUS_OK;
    counter *cursors = rows->tally.data() + FIRST_SEGMENT;
    TRY(queue_write(queue, cursors, starts.data(), rows->segments * sizeof(counter)));
    return LAUNCH(list_chosen, queue->stream, rows->chosen, rows->choices.data(), rows->chosen,
                  cursors, rows->list.data());
}

/* Clears bits of one byte, and returns what the byte was. A row may have been chosen twice. */
static __device__ uint8_t clear_bits(uint8_t *bytes, uint32_t index, uint8_t bits)
{
    uint32_t shift = index % 4 * 8, *word = reinterpret_cast<uint32_t *>(bytes) + index / 4;
    return (uint8_t)(atomicAnd(word, ~((uint32_t)bits << shift)) >> shift);
}

KERNEL clear_chosen(cache_view cache, const choice *choices, uint32_t count)
{
    if (thread_index() >= count) return;
    choice row = choices[thread_index()];
    if (row.sent) clear_bits(cache.dirty_flags, row.slot, row.sent);
    if (!row.leaves || clear_bits(cache.tags, row.slot, UINT8_MAX) == 0) return;
    cache.stamps[row.slot] = 0;
    atomicAdd(&cache.counts[cache.tables[row.table].pool].rows, UINT32_MAX);
}

status writeback_finish(writeback *rows, work_queue *queue, cache_view cache)
{
    return LAUNCH(clear_chosen, queue->stream, rows->chosen, cache, rows->choices.data(),
                  rows->chosen);
}

static void lay_out(writeback *rows, const cached_table *tables, size_t most_bytes)
{
    rows->first += rows->count;
    rows->count = 0;
    rows->record_bytes = 0;
    uint32_t end = 0;
    bool is_full = false;
    for (uint32_t segment = 0; segment < rows->segments; segment++) {
        uint32_t table = segment / 2, next = rows->first + rows->count;
        uint32_t size = segment % 2 ? tables[table].record_size : (uint32_t)sizeof(record_header);
        end += (uint32_t)rows->host_tally.data()[FIRST_SEGMENT + segment];
        uint32_t left = is_full || end < next ? 0 : end - next;
        size_t fitting = (most_bytes - MIN(rows->bytes(), most_bytes)) / (size + sizeof(uint64_t));
        uint32_t taken = (uint32_t)MIN((size_t)left, MAX(fitting, (size_t)(rows->count == 0)));
        rows->spans.data()[segment] = {rows->record_bytes, rows->count, taken, table, size};
        rows->count += taken;
        rows->record_bytes += (size_t)taken * size;
        is_full |= taken < left;
    }
}

KERNEL pack_records(cache_view cache, const record_span *spans, uint32_t span_count,
                    const uint32_t *slots, uint32_t count, uint32_t team_size, char *records,
                    uint64_t *hashes)
{
    team us(team_size);
    if (us.index >= count) return;
    record_span span =
        spans[count_while(span_count, [&](uint32_t i) { return spans[i].first <= us.index; }) - 1];
    const record_header *record = cache.tables[span.table].record(slots[us.index]);
    us.copy(records + span.offset + (us.index - span.first) * span.record_bytes, record,
            span.record_bytes);
    if (us.lane == 0) hashes[us.index] = record->hash;
}

status writeback_pack(writeback *rows, work_queue *queue, const cached_table *host_tables,
                      cache_view cache, uint32_t team_size, size_t most_bytes)
{
    lay_out(rows, host_tables, most_bytes);
    TRY(rows->buffer.reserve(queue, rows->bytes()));
    TRY(rows->host_buffer.reserve(rows->bytes()));
    TRY(rows->host_slots.reserve(rows->count));
    TRY(rows->device_spans.assign(queue, rows->spans.data(), rows->segments));
    /* Where most rows send only a header, two threads each are enough. */
    if (rows->record_bytes < 4 * sizeof(record_header) * rows->count) team_size = 2;
    char *records = rows->buffer.data();
    return LAUNCH(pack_records, queue->stream, (uint64_t)rows->count * team_size, cache,
                  rows->device_spans.data(), rows->segments, rows->list.data() + rows->first,
                  rows->count, team_size, records,
                  reinterpret_cast<uint64_t *>(records + rows->record_bytes));
}

returned_rows writeback_received(const writeback *rows, bool may_repeat)
{
    const char *records = rows->host_buffer.data();
    return {rows->spans.data(),
            rows->segments,
            rows->count,
            reinterpret_cast<const uint64_t *>(records + rows->record_bytes),
            records,
            rows->host_slots.data(),
            may_repeat};
}

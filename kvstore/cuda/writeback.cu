#include "kvstore/cuda/writeback.cuh"

status writeback_start(writeback *rows, work_queue *queue, uint32_t table_count)
{
    rows->segments = 2 * table_count;
    rows->listed = rows->first = rows->count = 0;
    TRY(rows->spans.reserve(rows->segments));
    TRY(rows->tally.reserve(queue, 1 + rows->segments));
    return queue_fill(queue, rows->tally.data(), 0, (1 + rows->segments) * sizeof(counter));
}

status writeback_place(writeback *rows, work_queue *queue)
{
    host_array<counter> starts;
    TRY(starts.reserve(rows->segments));
    for (uint32_t segment = 0; segment < rows->segments; segment++) {
        starts.data()[segment] = rows->listed;
        rows->listed += (uint32_t)rows->host_tally.data()[1 + segment];
    }
    if (rows->listed == 0) return STATUS_OK;
    TRY(rows->list.reserve(queue, rows->listed));
    return queue_write(queue, rows->tally.data() + 1, starts.data(),
                       rows->segments * sizeof(counter));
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
        end += (uint32_t)rows->host_tally.data()[1 + segment];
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

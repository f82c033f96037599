/* Both directions are bound by memory: the rows lie anywhere, and the records pass only once. So
 * rows are found in batches, visited in the order of their slots, and prefetched. What is written
 * goes past the CPU's caches, which spares reading it first. */
#include "kvstore/cuda/transfer.h"

#include "kvstore/base/cache_line.h"
#include "kvstore/memory/capture.h"

enum { AHEAD = 8, MOST_PREFETCHED = 16 * CACHE_LINE, DIGIT_BITS = 12, FEWEST_SORTED = 512 };

#ifdef __x86_64__
#include <immintrin.h>

/* Narrower streaming stores are slower than ordinary ones. */
__attribute__((target("avx"))) static void stream_bytes(void *to, const void *from, size_t bytes)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < bytes / sizeof(__m256i); i++)
        _mm256_stream_si256((__m256i *)to + i, _mm256_loadu_si256((const __m256i *)from + i));
}

#define CAN_STREAM() __builtin_cpu_supports("avx")
#define FINISH_STREAMS() _mm_sfence()
#else
#define stream_bytes memcpy
#define CAN_STREAM() false
#define FINISH_STREAMS() ((void)0)
#endif

/* How one table's rows are copied. */
typedef struct copier {
    row_set set; /* a copy, which no store can change */
    size_t weight_bytes, part_bytes;
    uint32_t parts;
    bool streams; /* only whole lines are worth it */
} copier;

static copier copier_for(const row_shard *shard, uint32_t table)
{
    const row_set *set = &shard->tables[table].sets[SET_ADMITTED];
    size_t weight_bytes = set->shape.dim * dtype_size(set->shape.type);
    return (copier){*set, weight_bytes, set->shape.dim * sizeof(float),
                    record_state_parts(&set->shape),
                    weight_bytes % CACHE_LINE == 0 && CAN_STREAM()};
}

static inline void copy_bytes(const copier *how, void *to, const void *from, size_t bytes)
{
    if (how->streams)
        stream_bytes(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

static inline void prefetch_bytes(const void *start, size_t bytes)
{
    for (size_t at = 0; at < MIN(bytes, MOST_PREFETCHED); at += CACHE_LINE)
        prefetch_line((const char *)start + at);
}

static inline void prefetch_row(const copier *how, uint32_t slot, bool with_values)
{
    prefetch_line(&row_set_meta(&how->set)[slot]);
    if (!with_values) return;
    prefetch_bytes(row_set_weights(&how->set, slot), how->weight_bytes);
    prefetch_bytes(row_set_state(&how->set, slot), how->parts * how->part_bytes);
}

/* Rows that lie near each other share their walks of the page tables. */
void order_by_slot(const uint32_t *slots, size_t count, uint32_t *order)
{
    if (count < FEWEST_SORTED) {
        for (uint32_t i = 0; i < count; i++) order[i] = i;
        return;
    }
    uint32_t all = 1U << (DIGIT_BITS - 1), next[1 << DIGIT_BITS] = {0};
    for (size_t i = 0; i < count; i++) all |= slots[i];
    int shift = 32 - __builtin_clz(all) - DIGIT_BITS;
    for (size_t i = 0; i < count; i++) next[slots[i] >> shift]++;
    for (uint32_t digit = 0, start = 0; digit < COUNT_OF(next); digit++) {
        uint32_t size = next[digit];
        next[digit] = start;
        start += size;
    }
    for (uint32_t i = 0; i < count; i++) order[next[slots[i] >> shift]++] = i;
}

/* ---- Checking out ---- */

static inline void write_values(const copier *how, char *values, const row_contents *row)
{
    const row_shape *shape = &how->set.shape;
    if (how->weight_bytes % SECTOR_BYTES)
        memset(values, 0, device_record_bytes(shape) - sizeof(record_header));
    copy_bytes(how, values, row->weights, how->weight_bytes);
    for (uint32_t part = 0; part < how->parts; part++)
        copy_bytes(how, values + record_state_offset(shape, part),
                   row->state + (size_t)part * shape->dim, how->part_bytes);
}

void shard_check_out(const row_batch *batch, const uint32_t *places, size_t count,
                     const row_reply *replies, char *records)
{
    const copier how = copier_for(batch->shard, batch->table);
    const uint32_t *slots = batch->slots;
    for (size_t i = 0, ahead = 0; i < count; i++) {
        for (; ahead < MIN(i + AHEAD, count); ahead++)
            prefetch_row(&how, slots[places[ahead]], replies[places[ahead]].kind != REPLY_NEW);
        uint32_t place = places[i], slot = slots[place];
        row_reply reply = replies[place];
        if (reply.kind == REPLY_NONE) continue;
        const row_meta *meta = &row_set_meta(&how.set)[slot];
        row_contents row = {meta->usage, meta->rowwise, row_set_weights(&how.set, slot),
                            row_set_state(&how.set, slot)};
        if (slot == NO_SLOT) shard_get(batch, place, &row);
        ASSERT(row.weights);
        char *record = records + (size_t)reply.sector * SECTOR_BYTES;
        record_header header = {row.usage, batch->hashes[place], batch->table, row.rowwise};
        copy_bytes(&how, record, &header, sizeof header);
        if (reply.kind != REPLY_NEW) write_values(&how, record + sizeof header, &row);
    }
    FINISH_STREAMS();
}

/* ---- Checking in ---- */

typedef struct check_in_job {
    const row_shard *shard;
    const returned_rows *rows;
    uint32_t *slots, *order; /* by row. The order counts from the start of the row's span */
} check_in_job;

static status find_span(void *context, size_t index, unsigned worker)
{
    (void)worker;
    const check_in_job *job = context;
    const record_span *span = &job->rows->spans[index];
    if (!span->count) return STATUS_OK;
    uint32_t *slots = job->slots + span->first;
    size_t absent = row_set_find(&job->shard->tables[span->table].sets[SET_ADMITTED],
                                 job->rows->hashes + span->first, span->count, slots);
    ASSERT(absent == 0);
    order_by_slot(slots, span->count, job->order + span->first);
    return STATUS_OK;
}

static void overwrite_rows(const check_in_job *job, const record_span *span, const uint32_t *places,
                           size_t count)
{
    const copier how = copier_for(job->shard, span->table);
    const row_shape *shape = &how.set.shape;
    const uint32_t *slots = job->slots + span->first;
    const char *records = job->rows->records + span->offset;
    size_t size = span->record_bytes;
    bool has_values = size > sizeof(record_header);
    for (size_t i = 0, ahead = 0; i < count; i++) {
        for (; ahead < MIN(i + AHEAD, count); ahead++) {
            prefetch_row(&how, slots[places[ahead]], has_values && !how.streams);
            prefetch_bytes(records + places[ahead] * size, size);
        }
        const record_header *record = (const record_header *)(records + places[i] * size);
        uint32_t slot = slots[places[i]];
        row_meta *meta = &row_set_meta(&how.set)[slot];
        meta->usage = record->usage;
        meta->dirty = true;
        if (!has_values) continue;
        meta->rowwise = record->rowwise;
        const char *values = (const char *)(record + 1);
        copy_bytes(&how, row_set_weights(&how.set, slot), values, how.weight_bytes);
        for (uint32_t part = 0; part < how.parts; part++)
            copy_bytes(&how, row_set_state(&how.set, slot) + (size_t)part * shape->dim,
                       values + record_state_offset(shape, part), how.part_bytes);
    }
    FINISH_STREAMS();
}

static status overwrite_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const check_in_job *job = context;
    size_t first = piece * ROWS_PER_TASK, end = MIN(first + ROWS_PER_TASK, job->rows->count);
    const record_span *span = job->rows->spans;
    for (size_t left = job->rows->span_count; left > 1; left -= left / 2)
        if (span[left / 2].first <= first) span += left / 2;
    for (; first < end; span++) {
        size_t stop = MIN(end, span->first + span->count);
        if (stop > first) overwrite_rows(job, span, job->order + first, stop - first);
        first = stop;
    }
    return STATUS_OK;
}

void shard_check_in(row_shard *shard, thread_pool *pool, const returned_rows *rows)
{
    check_in_job job = {shard, rows, rows->scratch, rows->scratch + rows->count};
    if (rows->may_repeat || rows->count <= ROWS_PER_TASK) pool = NULL;
    /* All are found first, as the index reads the metadata that is written next. */
    (void)pool_run(pool, rows->span_count, find_span, &job);
    for (const record_span *span = rows->spans; span < rows->spans + rows->span_count; span++)
        if (shard->capture && span->count)
            capture_slots(shard, span->table, job.slots + span->first, span->count);
    (void)pool_run(pool, divide_up(rows->count, ROWS_PER_TASK), overwrite_piece, &job);
}

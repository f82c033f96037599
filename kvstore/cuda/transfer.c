/* Both directions are bound by memory: the rows lie anywhere, and the records pass only once. So
 * rows are found in batches and prefetched, and what is written goes past the CPU's caches. */
#include "kvstore/cuda/transfer.h"

#include "kvstore/memory/table.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { AHEAD = 12, UNIT = 16, PIECE = 1024, MOST_PREFETCHED = 16 * CACHE_LINE };

/* `to` and `bytes` are multiples of UNIT. Other threads see the bytes after finish_streams. */
static inline void stream_bytes(void *to, const void *from, size_t bytes)
{
#ifdef __SSE2__
#pragma GCC unroll 4
    for (size_t i = 0; i < bytes / UNIT; i++)
        _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
#else
    memcpy(to, from, bytes);
#endif
}

static void finish_streams(void)
{
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static inline void prefetch_bytes(const void *start, size_t bytes)
{
    for (size_t at = 0; at < MIN(bytes, MOST_PREFETCHED); at += CACHE_LINE)
        __builtin_prefetch((const char *)start + at, 0, 2);
}

/* ---- Checking out ---- */

/* Pads the bytes with zeros to a whole UNIT, and returns their end. */
static inline char *append(char *to, const void *from, size_t bytes)
{
    size_t whole = bytes / UNIT * UNIT;
    stream_bytes(to, from, whole);
    if (whole == bytes) return to + bytes;
    char last[UNIT] = {0};
    memcpy(last, (const char *)from + whole, bytes - whole);
    stream_bytes(to + whole, last, UNIT);
    return to + whole + UNIT;
}

static inline void append_values(char *to, const row_shape *shape, const row_contents *row)
{
    static const char zeros[UNIT];
    to = append(to, row->weights, shape->dim * dtype_size(shape->type));
    for (size_t part = 0; part < record_state_parts(shape); part++)
        to = append(to, row->state + part * shape->dim, shape->dim * sizeof(float));
    /* A line that is streamed only in part is slow to write. */
    if ((uintptr_t)to % SECTOR_BYTES) stream_bytes(to, zeros, UNIT);
}

static inline void prefetch_row(const row_set *set, uint32_t slot, bool with_values)
{
    __builtin_prefetch(&row_set_meta(set)[slot]);
    if (!with_values) return;
    prefetch_bytes(row_set_weights(set, slot), shape_weight_bytes(&set->shape));
    prefetch_bytes(row_set_state(set, slot), shape_state_bytes(&set->shape));
}

void shard_check_out(const row_batch *batch, size_t first, size_t end, const row_reply *replies,
                     char *records)
{
    /* A copy, which the stores cannot change, stays in registers. */
    const row_set set = batch->shard->tables[batch->table].sets[SET_ADMITTED];
    const uint32_t *slots = batch->slots;
    for (size_t i = first, ahead = first; i < end; i++) {
        for (; ahead < MIN(i + AHEAD, end); ahead++)
            prefetch_row(&set, slots[ahead], replies[ahead].kind != REPLY_NEW);
        if (replies[i].kind == REPLY_NONE) continue;
        const row_meta *meta = &row_set_meta(&set)[slots[i]];
        row_contents row = {meta->usage, meta->rowwise, row_set_weights(&set, slots[i]),
                            row_set_state(&set, slots[i])};
        if (slots[i] == NO_SLOT) shard_get(batch, i, &row);
        record_header header = {row.usage, batch->hashes[i], batch->table, row.rowwise};
        char *values =
            append(records + (size_t)replies[i].sector * SECTOR_BYTES, &header, sizeof header);
        if (replies[i].kind != REPLY_NEW) append_values(values, &set.shape, &row);
    }
    finish_streams();
}

/* ---- Checking in ---- */

typedef struct check_in_job {
    const row_shard *shard;
    const returned_rows *rows;
    /* Takes the rows from `first` to `end`, which lie in the span. */
    void (*step)(const row_set *set, const returned_rows *rows, const record_span *span,
                 size_t first, size_t end);
} check_in_job;

static void find_rows(const row_set *set, const returned_rows *rows, const record_span *span,
                      size_t first, size_t end)
{
    (void)span;
    size_t absent = row_set_find(set, rows->hashes + first, end - first, rows->slots + first);
    ASSERT(absent == 0);
}

/* Whole lines are streamed, which spares reading them first. */
static inline bool fills_lines(const row_shape *shape)
{
    return shape->dim * dtype_size(shape->type) % CACHE_LINE == 0;
}

static inline void overwrite(void *to, const void *from, size_t bytes, bool streams)
{
    if (streams)
        stream_bytes(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

static void overwrite_rows(const row_set *shared, const returned_rows *rows,
                           const record_span *span, size_t first, size_t end)
{
    const row_set set = *shared;
    const row_shape *shape = &set.shape;
    const uint32_t *slots = rows->slots;
    size_t size = span->record_bytes;
    bool has_values = size > sizeof(record_header), streams = fills_lines(shape);
    const char *records = rows->records + span->offset;
    for (size_t i = first, ahead = first; i < end; i++) {
        for (; ahead < MIN(i + AHEAD, end); ahead++) {
            prefetch_row(&set, slots[ahead], has_values && !streams);
            prefetch_bytes(records + (ahead - span->first) * size, size);
        }
        const record_header *record = (const record_header *)(records + (i - span->first) * size);
        row_meta *meta = &row_set_meta(&set)[slots[i]];
        meta->usage = record->usage;
        meta->dirty = true;
        if (!has_values) continue;
        meta->rowwise = record->rowwise;
        const char *values = (const char *)(record + 1);
        overwrite(row_set_weights(&set, slots[i]), values, shape->dim * dtype_size(shape->type),
                  streams);
        for (uint32_t part = 0; part < record_state_parts(shape); part++)
            overwrite(row_set_state(&set, slots[i]) + (size_t)part * shape->dim,
                      values + record_state_offset(shape, part), shape->dim * sizeof(float),
                      streams);
    }
    finish_streams();
}

static status run_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const check_in_job *job = context;
    const returned_rows *rows = job->rows;
    size_t first = piece * PIECE, end = MIN(first + PIECE, rows->count);
    const record_span *span = rows->spans;
    for (size_t left = rows->span_count; left > 1; left -= left / 2)
        if (span[left / 2].first <= first) span += left / 2;
    for (; first < end; span++) {
        size_t stop = MIN(end, span->first + span->count);
        if (stop > first)
            job->step(&job->shard->tables[span->table].sets[SET_ADMITTED], rows, span, first, stop);
        first = stop;
    }
    return STATUS_OK;
}

void shard_check_in(row_shard *shard, thread_pool *pool, const returned_rows *rows)
{
    size_t pieces = divide_up(rows->count, PIECE);
    if (rows->may_repeat) pool = NULL;
    /* All are found first, as the index reads the metadata that the second step writes. */
    (void)pool_run(pool, pieces, run_piece, &(check_in_job){shard, rows, find_rows});
    (void)pool_run(pool, pieces, run_piece, &(check_in_job){shard, rows, overwrite_rows});
}

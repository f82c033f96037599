/* Both directions are bound by memory: the rows lie anywhere, and the records pass only once. So
 * rows go through three stages, a block at a time:
 *
 *     touch      one line of each row. Walks of the page tables overlap only when close together
 *     prefetch   the other lines
 *     copy       past the CPU's caches, which spares reading what is about to be overwritten */
#include "kvstore/cuda/transfer.h"

#include "kvstore/base/cache_line.h"
#include "kvstore/memory/capture.h"

enum { TOUCH, PREFETCH, COPY };
enum { BLOCK = 16, MOST_PREFETCHED = 16 * CACHE_LINE };

/* A block's copies are listed first, since an ordinary store waits behind streaming ones. */
typedef struct copy_list {
    size_t count;
    struct copy {
        void *to;
        const void *from;
        size_t bytes;
    } items[4 * BLOCK]; /* a header, weights, and two parts of state */
} copy_list;

static inline void add_copy(copy_list *list, void *to, const void *from, size_t bytes)
{
    list->items[list->count++] = (struct copy){to, from, bytes};
}

#ifdef __x86_64__
#include <immintrin.h>

/* Narrower streaming stores are slower than ordinary ones. */
__attribute__((target("avx"))) static void stream_copies(const copy_list *list)
{
    for (const struct copy *item = list->items, *end = item + list->count; item < end; item++) {
        __m256i *to = item->to;
        const __m256i *from = item->from;
#pragma GCC unroll 4
        for (size_t i = 0, count = item->bytes / sizeof *to; i < count; i++)
            _mm256_stream_si256(to + i, _mm256_loadu_si256(from + i));
    }
}

#define CAN_STREAM() __builtin_cpu_supports("avx")
#define FINISH_STREAMS() _mm_sfence()
#else
#define stream_copies(list) ((void)0)
#define CAN_STREAM() false
#define FINISH_STREAMS() ((void)0)
#endif

/* How one table's rows are copied. */
typedef struct copier {
    row_set set; /* a copy, so the compiler knows that no store changes it */
    size_t weight_bytes, part_bytes;
    uint32_t parts;
    bool streams; /* uses streaming stores, which pay only for whole cache lines */
} copier;

static copier copier_for(const row_shard *shard, uint32_t table)
{
    const row_set *set = &shard->tables[table].sets[SET_ADMITTED];
    size_t weight_bytes = shape_packed_bytes(&set->shape);
    return (copier){*set, weight_bytes, set->shape.dim * sizeof(float),
                    record_state_parts(&set->shape),
                    weight_bytes % CACHE_LINE == 0 && CAN_STREAM()};
}

static void run_copies(const copier *how, const copy_list *list)
{
    if (how->streams) stream_copies(list);
    for (size_t i = 0; !how->streams && i < list->count; i++)
        memcpy(list->items[i].to, list->items[i].from, list->items[i].bytes);
}

/* GCC takes a function that only prefetches to do nothing, and drops the calls that remain. */
#define PREFETCHER static inline __attribute__((always_inline)) void

PREFETCHER touch_values(const copier *how, uint32_t slot)
{
    prefetch_line(row_set_weights(&how->set, slot));
    if (how->parts) prefetch_line(row_set_state(&how->set, slot));
}

PREFETCHER prefetch_rest(const void *start, size_t bytes)
{
    for (size_t at = CACHE_LINE; at < MIN(bytes, MOST_PREFETCHED); at += CACHE_LINE)
        prefetch_line((const char *)start + at);
}

PREFETCHER prefetch_values(const copier *how, uint32_t slot)
{
    prefetch_rest(row_set_weights(&how->set, slot), how->weight_bytes);
    prefetch_rest(row_set_state(&how->set, slot), how->parts * how->part_bytes);
}

typedef struct block {
    size_t first, end;
} block;

/* The places from `first` to `end` that are in a stage at one turn of the loop. */
static inline block block_at(size_t first, size_t end, size_t turn, size_t stage)
{
    size_t start = turn < stage ? end : first + (turn - stage) * BLOCK;
    return (block){start, MIN(start + BLOCK, end)};
}

/* ---- Checking out ---- */

static inline void list_record(const copier *how, char *record, const record_header *header,
                               const row_contents *row, copy_list *list)
{
    const row_shape *shape = &how->set.shape;
    char *values = record + sizeof *header;
    if (row && how->weight_bytes % SECTOR_BYTES) memset(record, 0, device_record_bytes(shape));
    add_copy(list, record, header, sizeof *header);
    if (!row) return;
    add_copy(list, values, row->weights, how->weight_bytes);
    for (uint32_t part = 0; part < how->parts; part++)
        add_copy(list, values + record_state_offset(shape, part),
                 row->state + (size_t)part * shape->dim, how->part_bytes);
}

void shard_check_out(const row_batch *batch, size_t first, size_t end, const row_reply *replies,
                     char *records)
{
    const copier how = copier_for(batch->shard, batch->table);
    const row_meta *meta = row_set_meta(&how.set);
    const uint32_t *slots = batch->slots;
    for (size_t turn = 0; turn < divide_up(end - first, BLOCK) + COPY; turn++) {
        block touched = block_at(first, end, turn, TOUCH),
              near = block_at(first, end, turn, PREFETCH),
              copied = block_at(first, end, turn, COPY);
        for (size_t i = touched.first; i < touched.end; i++)
            if (replies[i].kind != REPLY_NEW) touch_values(&how, slots[i]);
        for (size_t i = touched.first; i < touched.end; i++) prefetch_line(&meta[slots[i]]);
        for (size_t i = near.first; i < near.end; i++)
            if (replies[i].kind != REPLY_NEW) prefetch_values(&how, slots[i]);
        record_header headers[BLOCK];
        copy_list list;
        list.count = 0;
        for (size_t i = copied.first; i < copied.end; i++) {
            if (replies[i].kind == REPLY_NONE) continue;
            uint32_t slot = slots[i];
            row_contents row = {meta[slot].usage, meta[slot].rowwise,
                                row_set_weights(&how.set, slot), row_set_state(&how.set, slot)};
            if (slot == NO_SLOT) shard_get(batch, i, &row);
            record_header *header = &headers[i % BLOCK];
            *header = (record_header){row.usage, batch->hashes[i], batch->table, row.rowwise};
            list_record(&how, records + (size_t)replies[i].sector * SECTOR_BYTES, header,
                        replies[i].kind == REPLY_NEW ? NULL : &row, &list);
        }
        run_copies(&how, &list);
    }
    FINISH_STREAMS();
}

/* ---- Checking in ---- */

typedef struct check_in_job {
    const row_shard *shard;
    const returned_rows *rows;
    /* Takes the rows from `first` to `end`, which lie in the span. */
    void (*step)(const struct check_in_job *job, const record_span *span, size_t first, size_t end);
} check_in_job;

static void find_rows(const check_in_job *job, const record_span *span, size_t first, size_t end)
{
    size_t absent = row_set_find(&job->shard->tables[span->table].sets[SET_ADMITTED],
                                 job->rows->hashes + first, end - first, job->rows->slots + first);
    ASSERT(absent == 0);
}

static inline void list_values(const copier *how, uint32_t slot, const char *values,
                               copy_list *list)
{
    const row_shape *shape = &how->set.shape;
    add_copy(list, row_set_weights(&how->set, slot), values, how->weight_bytes);
    for (uint32_t part = 0; part < how->parts; part++)
        add_copy(list, row_set_state(&how->set, slot) + (size_t)part * shape->dim,
                 values + record_state_offset(shape, part), how->part_bytes);
}

static void overwrite_rows(const check_in_job *job, const record_span *span, size_t first,
                           size_t end)
{
    const copier how = copier_for(job->shard, span->table);
    row_meta *meta = row_set_meta(&how.set);
    const uint32_t *slots = job->rows->slots;
    const char *records = job->rows->records + span->offset;
    size_t size = span->record_bytes;
    bool has_values = size > sizeof(record_header);
    for (size_t turn = 0; turn < divide_up(end - first, BLOCK) + COPY; turn++) {
        block touched = block_at(first, end, turn, TOUCH),
              near = block_at(first, end, turn, PREFETCH),
              copied = block_at(first, end, turn, COPY);
        /* A row that gets streaming stores must stay out of the CPU's cache. So touch its
         * neighbour, which loads the same page's TLB entry. */
        for (size_t i = touched.first; i < touched.end; i++)
            if (has_values) touch_values(&how, slots[i] ^ how.streams);
        for (size_t i = touched.first; i < touched.end; i++) prefetch_line(&meta[slots[i]]);
        for (size_t i = near.first; i < near.end; i++) {
            prefetch_rest(records + (i - span->first) * size, size + CACHE_LINE);
            if (has_values && !how.streams) prefetch_values(&how, slots[i]);
        }
        copy_list list;
        list.count = 0;
        for (size_t i = copied.first; i < copied.end; i++) {
            const record_header *record = (const void *)(records + (i - span->first) * size);
            meta[slots[i]].usage = record->usage;
            meta[slots[i]].dirty = true;
            if (!has_values) continue;
            meta[slots[i]].rowwise = record->rowwise;
            list_values(&how, slots[i], (const char *)(record + 1), &list);
        }
        run_copies(&how, &list);
    }
    FINISH_STREAMS();
}

static status run_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const check_in_job *job = context;
    size_t first = piece * ROWS_PER_TASK, end = MIN(first + ROWS_PER_TASK, job->rows->count);
    const record_span *span = job->rows->spans;
    for (size_t left = job->rows->span_count; left > 1; left -= left / 2)
        if (span[left / 2].first <= first) span += left / 2;
    for (; first < end; span++) {
        size_t stop = MIN(end, span->first + span->count);
        if (stop > first) job->step(job, span, first, stop);
        first = stop;
    }
    return STATUS_OK;
}

void shard_check_in(row_shard *shard, thread_pool *pool, const returned_rows *rows)
{
    size_t pieces = divide_up(rows->count, ROWS_PER_TASK);
    if (rows->may_repeat) pool = NULL;
    /* Find all rows before copying any: a lookup reads the metadata that the copies overwrite. */
    (void)pool_run(pool, pieces, run_piece, &(check_in_job){shard, rows, find_rows});
    for (const record_span *span = rows->spans; span < rows->spans + rows->span_count; span++)
        if (shard->capture && span->count)
            capture_slots(shard, span->table, rows->slots + span->first, span->count);
    (void)pool_run(pool, pieces, run_piece, &(check_in_job){shard, rows, overwrite_rows});
}

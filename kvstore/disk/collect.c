#include "kvstore/disk/collect.h"

#include "kvstore/disk/spill.h"

#include <stdlib.h>

enum { SAMPLE_ROWS = 32, ENOUGH_EXPIRED = 3 };

/* Copies a bitmap, which others go on clearing. Free *copy even after a failure. */
static status copy_bits(run_set *set, const run *rows, const uint64_t *bitmap, uint64_t **copy)
{
    TRY(ALLOC(*copy, bitmap_words(rows->rows)));
    pthread_mutex_lock(&set->lock);
    if (bitmap) memcpy(*copy, bitmap, bitmap_words(rows->rows) * sizeof *bitmap);
    pthread_mutex_unlock(&set->lock);
    return STATUS_OK;
}

/* ---- Expiring ---- */

typedef struct expiry_scan {
    run_set *set;
    run *rows;
    expiry_rules rules;
    uint64_t *chosen;
    buffer scratch;
    size_t expired;
} expiry_scan;

static status kill_if_expired(void *context, uint32_t place, const stored_row *row)
{
    expiry_scan *scan = context;
    run_set *set = scan->set;
    if (!rules_expire(&scan->rules, row->table, &set->shapes[row->table],
                      scan->rows->first_address + place, stored_record(row)))
        return STATUS_OK;
    scan->expired++;
    pthread_mutex_lock(&set->lock);
    bool resident = bit_at(scan->rows->resident, place);
    set->tables[row->table].expired += row_kill(set, scan->rows, place, set->epoch) && !resident;
    pthread_mutex_unlock(&set->lock);
    return STATUS_OK;
}

/* Visits all the live rows that a rule holds for or, with a `stride`, about one in that many. */
static status scan_for_expired(expiry_scan *scan, uint32_t stride)
{
    const run *rows = scan->rows;
    free(scan->chosen);
    TRY(copy_bits(scan->set, rows, rows->live, &scan->chosen));
    for (uint32_t place = 0, seen = 0; stride > 1 && place < rows->rows; place++)
        if (bit_at(scan->chosen, place) && seen++ % stride != stride / 2)
            bit_flip(scan->chosen, place);
    for (uint32_t i = 0; i < rows->section_count; i++)
        if (rules_apply(&scan->rules, rows->sections[i].table, rows->first_address))
            TRY(run_scan(rows, &rows->sections[i], scan->chosen, scan->set->shapes, &scan->scratch,
                         kill_if_expired, scan));
    return STATUS_OK;
}

status run_expire(run_set *set, run *rows, bool thoroughly)
{
    expiry_scan scan = {.set = set, .rows = rows};
    uint32_t live = 0;
    pthread_mutex_lock(&set->lock);
    for (uint32_t i = 0; i < rows->section_count; i++)
        if (rules_apply(&set->rules, rows->sections[i].table, rows->first_address))
            live += section_count_bits(&rows->sections[i], rows->live);
    status result = live ? rules_copy(&set->rules, &scan.rules) : STATUS_OK;
    pthread_mutex_unlock(&set->lock);

    uint32_t stride = thoroughly ? 1 : live / SAMPLE_ROWS;
    if (live && result == STATUS_OK) result = scan_for_expired(&scan, stride);
    if (stride > 1 && result == STATUS_OK && scan.expired >= ENOUGH_EXPIRED)
        result = scan_for_expired(&scan, 1);
    rules_free(&scan.rules);
    free(scan.chosen);
    buffer_free(&scan.scratch);
    return result;
}

/* ---- Copying ---- */

/* One section of an input. */
typedef struct source {
    run *rows;
    const run_section *section;
    const uint64_t *chosen;
} source;

typedef struct collection {
    run_set *set;
    run *const *inputs;
    size_t input_count;
    uint32_t epoch;
    uint64_t **chosen; /* by input: the rows to copy */
    source *sources;   /* in the order of the new run */
    size_t source_count;
    run *made;
    blob_writer *writer;
    uint64_t *hashes; /* by place in the new run */
    uint32_t place;
    size_t row_bytes; /* of the section that is being copied */
    buffer scratch;
} collection;

static status plan(collection *job, bool forgetting, sort_item **order)
{
    bool has_resident = false;
    TRY(ALLOC(job->chosen, job->input_count));
    for (size_t i = 0; i < job->input_count; i++) {
        const run *rows = job->inputs[i];
        TRY(copy_bits(job->set, rows, forgetting ? rows->resident : rows->live, &job->chosen[i]));
        has_resident |= rows->resident != NULL;
        job->source_count += rows->section_count;
    }
    TRY(ALLOC(job->sources, job->source_count));
    TRY(ALLOC(*order, 2 * job->source_count));
    sort_item *item = *order;
    for (size_t i = 0; i < job->input_count; i++)
        for (uint32_t s = 0; s < job->inputs[i]->section_count; s++)
            *item++ = (sort_item){section_key(&job->inputs[i]->sections[s]), i << 32 | s};
    sort_items(*order, job->source_count);
    for (size_t i = 0; i < job->source_count; i++) {
        item = &(*order)[i];
        run *rows = job->inputs[item->value >> 32];
        job->sources[i] =
            (source){rows, &rows->sections[(uint32_t)item->value], job->chosen[item->value >> 32]};
        item->value = section_count_bits(job->sources[i].section, job->sources[i].chosen);
    }
    TRY(run_plan(job->set, *order, job->source_count, has_resident, &job->made));
    job->made->age = job->inputs[0]->age;
    job->made->epoch = job->epoch;
    return ALLOC(job->hashes, job->made->rows);
}

static status copy_row(void *context, uint32_t place, const stored_row *row)
{
    (void)place;
    collection *job = context;
    if (job->set->closing) return FAIL(STATUS_INTERRUPTED, "the store is closing");
    job->hashes[job->place++] = row->hash;
    return blob_append(job->writer, row, job->row_bytes);
}

static status copy_rows(collection *job)
{
    TRY(blob_begin(job->set->blobs, false, &job->writer));
    for (const source *from = job->sources; from < job->sources + job->source_count; from++) {
        job->row_bytes = from->section->row_bytes;
        TRY(run_scan(from->rows, from->section, from->chosen, job->set->shapes, &job->scratch,
                     copy_row, job));
    }
    return STATUS_OK;
}

/* Moves the keys of those of the copied rows in [first, end) that are still live. */
static status move_keys(collection *job, const source *from, uint32_t first, uint32_t end)
{
    run_set *set = job->set;
    run_section piece = {.first = first, .rows = end - first};
    locator *addresses = locator_of(set, job->epoch);
    locator_prefetch(addresses, from->section->table, job->hashes + job->place,
                     section_count_bits(&piece, from->chosen));
    for (uint32_t old = first; old < end; old++) {
        if (!bit_at(from->chosen, old)) continue;
        uint32_t place = job->place++;
        if (!bit_at(from->rows->live, old)) continue;
        if (address_is_outdated(set, from->section->table, job->hashes[place],
                                from->rows->first_address + old)) {
            row_kill(set, from->rows, old, job->epoch);
            continue;
        }
        TRY(locator_put(addresses, from->section->table, job->hashes[place],
                        job->made->first_address + place));
        row_make_live(set, job->made, place, bit_at(from->rows->resident, old));
        bit_put(job->made->was_resident, place, bit_at(from->rows->was_resident, old));
        row_kill(set, from->rows, old, job->epoch);
    }
    return STATUS_OK;
}

static status move_all_keys(collection *job)
{
    run_set *set = job->set;
    job->place = 0;
    for (const source *from = job->sources; from < job->sources + job->source_count; from++) {
        uint32_t end = from->section->first + from->section->rows;
        for (uint32_t first = from->section->first; first < end; first += 2 * PIECE_ROWS) {
            pthread_mutex_lock(&set->flushing);
            pthread_mutex_lock(&set->changing);
            pthread_mutex_lock(&set->lock);
            set->moves++;
            status result = move_keys(job, from, first, MIN(end, first + 2 * PIECE_ROWS));
            pthread_mutex_unlock(&set->lock);
            pthread_mutex_unlock(&set->changing);
            pthread_mutex_unlock(&set->flushing);
            TRY(result);
        }
    }
    return STATUS_OK;
}

static status write_copy(collection *job)
{
    status result = copy_rows(job);
    TRY(run_commit(job->set, job->made, job->writer, result));
    result = move_all_keys(job);
    run_seal(job->set, job->made);
    return result;
}

/* A row that is forgotten keeps its index entry, so its run must go in the same instant. Otherwise
 * a checkpoint's readers, which have no bitmaps, would find it. If a cut has opened meanwhile, the
 * run stays for a later job. */
static void remove_input(run_set *set, run *rows)
{
    pthread_mutex_lock(&set->changing);
    pthread_mutex_lock(&set->lock);
    for (uint32_t place = 0; !set->cut_is_open && rows->live_bytes; place++)
        set->forgotten_rows += row_kill(set, rows, place, set->epoch);
    if (!set->cut_is_open) run_set_remove(set, rows);
    pthread_mutex_unlock(&set->lock);
    pthread_mutex_unlock(&set->changing);
}

status runs_collect(run_set *set, run *const *inputs, size_t count, bool forgetting)
{
    /* A retired rule would not hold at a row's new address. */
    for (size_t i = 0; i < count; i++) TRY(run_expire(set, inputs[i], true));

    collection job = {.set = set, .inputs = inputs, .input_count = count};
    /* The copy is before any cut that all of its inputs are before. */
    for (size_t i = 0; i < count; i++) job.epoch = MAX(job.epoch, inputs[i]->epoch);
    sort_item *order = NULL;
    status result = plan(&job, forgetting, &order);
    free(order);
    if (result == STATUS_OK && job.made->rows)
        result = write_copy(&job);
    else
        run_free(job.made);
    for (size_t i = 0; i < count && result == STATUS_OK; i++) remove_input(set, inputs[i]);
    for (size_t i = 0; job.chosen && i < count; i++) free(job.chosen[i]);
    free(job.chosen);
    free(job.sources);
    free(job.hashes);
    buffer_free(&job.scratch);
    return result;
}

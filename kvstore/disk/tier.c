#include "kvstore/disk/tier.h"

#include "kvstore/base/clock.h"
#include "kvstore/disk/cut.h"
#include "kvstore/disk/directory.h"
#include "kvstore/disk/prefetch.h"
#include "kvstore/disk/sorted_index.h"
#include "kvstore/disk/source.h"
#include "kvstore/disk/writeback.h"

#include <stdlib.h>

/* What writing a table file takes, here and in RocksDB. */
enum { TABLE_WRITER_BYTES = 2 * 1024 * 1024 };

static const double SETTLE_SECONDS = 30;

struct cold_tier {
    tier_options options; /* with its own copy of the shapes. A reader's budget is one shard's */
    row_source *sources;
    uint32_t source_count;
    prefetcher *ahead;
    size_t buffer_bytes;
    _Atomic uint64_t wait_nanoseconds;

    /* A trainer's only. */
    run_set *own;
    collector *upkeep;
    writeback *outgoing;
    atomic_bool used;
    uint64_t spilled_bytes;
};

/* ---- What the prefetcher reads ---- */

static void drop_expired(const row_source *source, uint32_t table, size_t count,
                         const uint64_t *before, uint64_t *addresses, char *rows)
{
    const row_shape *shape = &source->shapes[table];
    for (size_t i = 0; i < count; i++)
        if (addresses[i] != before[i] &&
            rules_expire(source_rules(source), table, shape, addresses[i],
                         stored_record((stored_row *)(rows + i * stored_size(shape, true)))))
            addresses[i] = NO_ADDRESS;
}

/* A trainer's rules change while other threads are here, so tier_fetch applies those. */
static status read_stored(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                          uint64_t *addresses, char *rows)
{
    const cold_tier *tier = context;
    size_t stride = stored_size(&tier->options.shapes[table], true);
    for (const row_source *source = tier->sources; source < tier->sources + tier->source_count;
         source++) {
        size_t first = 0, end;
        while (first < count && hashes[first] < source->held.first) first++;
        for (end = first; end < count && hashes[end] <= source->held.last;) end++;
        if (end == first) continue;
        uint64_t before[PIECE_ROWS], *found = addresses + first;
        memcpy(before, found, (end - first) * sizeof *before);
        TRY(source_read(source, table, hashes + first, end - first, found, rows + first * stride));
        if (!tier->own)
            drop_expired(source, table, end - first, before, found, rows + first * stride);
    }
    return STATUS_OK;
}

static void keep_live(void *context, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                      size_t count)
{
    const cold_tier *tier = context;
    if (tier->own) run_set_keep_live(tier->own, table, hashes, addresses, count);
}

/* ---- Creating ---- */

/* The limit is kept by forgetting whole runs. */
static size_t write_buffer_share(size_t budget, uint64_t limit)
{
    size_t share = MIN(budget / 40, limit ? limit / 16 : SIZE_MAX);
    return CLAMP(share, 64 * KIB, 32 * MIB);
}

static size_t prefetch_share(size_t budget)
{
    return CLAMP(budget / 32, 64 * KIB, 128 * MIB);
}

/* The write buffers, which fill at once when spilling starts, take well under what FREE_MEM keeps
 * free. The locator and the filters grow slowly enough for the checks to see them. */
static status set_up(cold_tier *tier, const tier_options *options, uint32_t source_count,
                     const char *own_folder)
{
    disk_settings settings = options->settings;
    row_shape *shapes;
    TRY(ALLOC(shapes, options->table_count));
    memcpy(shapes, options->shapes, options->table_count * sizeof *shapes);
    tier->options = (tier_options){shapes, options->table_count, settings};
    tier->options.settings.budget /= source_count;
    tier->buffer_bytes = write_buffer_share(settings.budget, settings.limit);
    TRY(ALLOC(tier->sources, source_count));
    prefetch_source source = {read_stored, keep_live, tier, shapes, options->table_count};
    TRY(prefetch_create(&source, prefetch_share(settings.budget), &tier->ahead));
    if (!own_folder) return STATUS_OK;

    row_source *own = &tier->sources[tier->source_count++];
    *own = (row_source){.held = ALL_HASHES, .shapes = shapes};
    blob_options files = {.memory_bytes = settings.budget / 32,
                          .direct_reads = settings.direct_reads};
    TRY(run_set_create(own_folder, shapes, options->table_count, settings.budget, &files,
                       &own->runs));
    tier->own = own->runs;
    TRY(collector_create(tier->own, tier->buffer_bytes, settings.limit, &tier->upkeep));
    return writeback_create(tier->own, tier->upkeep, tier->buffer_bytes, &tier->outgoing);
}

static status create(const tier_options *options, uint32_t source_count, const char *own_folder,
                     cold_tier **created)
{
    cold_tier *tier;
    TRY(ALLOC(tier, 1));
    status result = set_up(tier, options, source_count, own_folder);
    if (result == STATUS_OK)
        *created = tier;
    else
        tier_destroy(tier);
    return result;
}

status tier_create(const char *folder, const tier_options *options, cold_tier **created)
{
    return create(options, 1, folder, created);
}

status tier_adopt(cold_tier *tier)
{
    tier->used = true;
    TRY(blobs_start(tier->own->blobs));
    TRY(directory_load(tier->own, true, NULL));
    /* The policy may have changed. */
    return rules_retire(&tier->own->rules, tier->own->next_address);
}

status tier_create_readonly(const tier_options *options, uint32_t shard_count, cold_tier **created)
{
    return create(options, shard_count, NULL, created);
}

/* Shards whose ranks routed their own ids may each have a row, and only the first one's counts. */
static bool sources_overlap(const cold_tier *tier)
{
    return tier->source_count > 1 && tier->sources[0].held.last >= tier->sources[1].held.first;
}

status tier_attach(cold_tier *tier, const stored_shard *stored)
{
    const cold_tier *old = stored->previous;
    const row_source *previous =
        old && tier->source_count < old->source_count ? &old->sources[tier->source_count] : NULL;
    if (previous && sources_overlap(old)) previous = NULL;
    if (previous && memcmp(&previous->held, &stored->held, sizeof stored->held) != 0)
        previous = NULL;
    return source_open(&tier->sources[tier->source_count++], stored, &tier->options, previous);
}

bool tier_holds_files(const cold_tier *tier)
{
    for (uint32_t i = 0; i < tier->source_count; i++)
        if (tier->sources[i].runs && !blobs_hold_files(tier->sources[i].runs->blobs)) return false;
    return true;
}

void tier_destroy(cold_tier *tier)
{
    if (!tier) return;
    prefetch_destroy(tier->ahead);
    writeback_destroy(tier->outgoing);
    collector_destroy(tier->upkeep);
    for (uint32_t i = 0; i < tier->source_count; i++) source_close(&tier->sources[i]);
    free(tier->sources);
    free((row_shape *)tier->options.shapes);
    free(tier);
}

/* ---- Reading ---- */

bool tier_is_empty(const cold_tier *tier)
{
    return tier->own && !tier->used;
}

typedef struct fetch {
    const cold_tier *tier;
    uint32_t table;
    row_visitor visit;
    void *context;
} fetch;

static status pass_unexpired(void *context, uint64_t tag, const row_record *record,
                             uint64_t address)
{
    const fetch *job = context;
    const run_set *own = job->tier->own;
    if (own && rules_expire(&own->rules, job->table, &own->shapes[job->table], address, record))
        return STATUS_OK;
    return job->visit(job->context, tag, record, address);
}

/* Leaves the rows that may exist, so that a new id costs no more than that. */
static size_t select_rows(run_set *set, uint32_t table, sort_item *wanted, size_t count)
{
    size_t left = 0;
    for (size_t first = 0; first < count; first += PIECE_ROWS) {
        uint64_t hashes[PIECE_ROWS] = {0};
        size_t length = MIN(count - first, PIECE_ROWS);
        for (size_t i = 0; i < length; i++) hashes[i] = wanted[first + i].key;
        uint64_t selected = run_set_select(set, table, hashes, length);
        for (; selected; selected &= selected - 1)
            wanted[left++] = wanted[first + (size_t)__builtin_ctzll(selected)];
    }
    return left;
}

static status sort_wanted(const uint64_t *hashes, size_t count, sort_item **wanted)
{
    TRY(ALLOC(*wanted, 2 * count));
    for (size_t i = 0; i < count; i++) (*wanted)[i] = (sort_item){hashes[i], i};
    sort_items(*wanted, count);
    return STATUS_OK;
}

static status fetch_wanted(cold_tier *tier, fetch *job, sort_item *wanted, size_t count)
{
    if (tier->own)
        TRY(writeback_read(tier->outgoing, job->table, wanted, &count, pass_unexpired, job));
    TRY(prefetch_take(tier->ahead, job->table, wanted, &count, pass_unexpired, job));
    if (tier->own) count = select_rows(tier->own, job->table, wanted, count);
    return prefetch_read(tier->ahead, job->table, wanted, count, pass_unexpired, job);
}

status tier_fetch(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                  row_visitor visit, void *context)
{
    if (!count || tier_is_empty(tier)) return STATUS_OK;
    sort_item *wanted;
    TRY(sort_wanted(hashes, count, &wanted));
    double started = monotonic_seconds();
    status result = fetch_wanted(tier, &(fetch){tier, table, visit, context}, wanted, count);
    tier->wait_nanoseconds += (uint64_t)((monotonic_seconds() - started) * 1e9);
    free(wanted);
    return result;
}

status tier_prefetch(cold_tier *tier, uint32_t table, const uint64_t *hashes, size_t count)
{
    if (!count || tier_is_empty(tier)) return STATUS_OK;
    sort_item *wanted;
    TRY(sort_wanted(hashes, count, &wanted));
    status result = prefetch_add(tier->ahead, table, wanted, count);
    free(wanted);
    return result;
}

void tier_release(cold_tier *tier, uint32_t table, const uint64_t *hashes,
                  const uint64_t *addresses, size_t count)
{
    if (count) writeback_release(tier->outgoing, table, hashes, addresses, count);
}

status tier_list(cold_tier *tier, uint32_t table, hash_range *range, size_t limit, buffer *items,
                 size_t *count)
{
    /* The buffers come first, as rows move from them into runs meanwhile. */
    if (tier->own) TRY(writeback_list(tier->outgoing, table, *range, items, count));
    for (uint32_t i = 0; i < tier->source_count; i++)
        TRY(source_list(&tier->sources[i], table, range, limit, items, count));
    return STATUS_OK;
}

disk_usage tier_measure(cold_tier *tier)
{
    disk_usage usage = {.write_buffer_bytes = tier->buffer_bytes,
                        .wait_seconds = (double)tier->wait_nanoseconds * 1e-9,
                        .spilled_bytes = tier->spilled_bytes};
    size_t buffered = tier->own ? writeback_bytes(tier->outgoing) : 0;
    /* While spilling goes on, one buffer is always in use. */
    usage.in_flight_bytes = MIN(buffered, tier->buffer_bytes);
    usage.memory_bytes = buffered + prefetch_bytes(tier->ahead);
    for (uint32_t i = 0; i < tier->source_count; i++) source_measure(&tier->sources[i], &usage);
    return usage;
}

disk_rows tier_count(cold_tier *tier, uint32_t table)
{
    disk_rows rows = {.only_on_disk = tier->own ? writeback_count(tier->outgoing, table) : 0};
    for (uint32_t i = 0; i < tier->source_count; i++) {
        run_set *set = tier->sources[i].runs;
        if (!set) continue;
        pthread_mutex_lock(&set->lock);
        rows.only_on_disk +=
            set->tables[table].live - (tier->own ? set->tables[table].resident : 0);
        rows.expired += set->tables[table].expired;
        pthread_mutex_unlock(&set->lock);
    }
    return rows;
}

/* ---- Loading ---- */

status tier_stream(cold_tier *tier, hash_range range, stream_kind kind, stream_visitor visit,
                   void *context)
{
    uint32_t count = sources_overlap(tier) ? 1 : tier->source_count;
    for (uint32_t i = 0; i < count; i++)
        TRY(source_stream(&tier->sources[i], range, kind, visit, context));
    return STATUS_OK;
}

uint64_t tier_count_new(const cold_tier *tier)
{
    uint64_t count = 0;
    for (uint32_t i = 0; i < tier->source_count; i++) count += source_count_new(&tier->sources[i]);
    return count;
}

row_change tier_compare(const cold_tier *tier, uint32_t table, const known_row *row)
{
    const row_source *source = tier->sources;
    for (size_t left = tier->source_count; left > 1; left -= left / 2)
        source += source[left / 2].held.first <= row->hash ? left / 2 : 0;
    if (sources_overlap(tier) || row->hash < source->held.first || row->hash > source->held.last)
        return ROW_MAY_DIFFER;
    uint64_t address = delta_find(&source->delta, row->address_half);
    if (address == NO_ADDRESS) return ROW_MAY_DIFFER;
    return rules_expire_row(source_rules(source), table, &source->shapes[table], address,
                            &row->usage, row->weights)
               ? ROW_EXPIRED
               : ROW_SAME;
}

void tier_end_loading(cold_tier *tier)
{
    for (uint32_t i = 0; i < tier->source_count; i++) source_end_loading(&tier->sources[i]);
    if (tier->used) collector_wake(tier->upkeep, true);
}

size_t tier_memory_to_write(const cold_tier *tier, uint64_t file_bytes)
{
    size_t budget = tier->options.settings.budget;
    uint64_t most_rows = file_bytes / stored_size(&(row_shape){0}, false);
    if (!file_bytes) return 0;
    return 2 * tier->buffer_bytes + TABLE_WRITER_BYTES + MIN(2 * most_rows, index_share(budget)) +
           MIN(16 * most_rows, 2 * locator_least_share(budget));
}

/* ---- Writing ---- */

status tier_write_begin(cold_tier *tier, size_t count, size_t record_bytes)
{
    TRY(writeback_begin(tier->outgoing, count, record_bytes));
    tier->used = true;
    return STATUS_OK;
}

row_record *tier_put(cold_tier *tier, uint32_t table, uint64_t hash, size_t size, bool resident)
{
    tier->spilled_bytes += sizeof(stored_row) + size;
    return writeback_put(tier->outgoing, table, hash, size, resident);
}

void tier_delete(cold_tier *tier, uint32_t table, uint64_t hash)
{
    writeback_put(tier->outgoing, table, hash, 0, false);
}

void tier_leave(cold_tier *tier, uint32_t table, uint64_t hash)
{
    writeback_leave(tier->outgoing, table, hash);
}

void tier_expect(const cold_tier *tier, uint32_t table, uint64_t hash)
{
    writeback_expect(tier->outgoing, table, hash, false);
}

void tier_write_end(cold_tier *tier)
{
    writeback_end(tier->outgoing);
}

size_t tier_write_unit(const cold_tier *tier)
{
    return MIN(tier->buffer_bytes / 4, MIB);
}

size_t tier_fetch_unit(const cold_tier *tier)
{
    return tier->buffer_bytes / 2;
}

status tier_bound_memory(cold_tier *tier)
{
    return index_flush_if_due(tier->own, true);
}

void tier_set_rule(cold_tier *tier, uint32_t table, const expiry_rule *rule)
{
    pthread_mutex_lock(&tier->own->lock);
    rules_set(&tier->own->rules, table, rule);
    pthread_mutex_unlock(&tier->own->lock);
    if (tier->used) collector_wake(tier->upkeep, true);
}

status tier_retire_rules(cold_tier *tier)
{
    TRY(writeback_drain(tier->outgoing));
    return collector_retire_rules(tier->upkeep);
}

void tier_resize(cold_tier *tier, size_t budget, uint64_t limit)
{
    tier->own->budget = tier->options.settings.budget = budget;
    tier->options.settings.limit = limit;
    tier->buffer_bytes = write_buffer_share(budget, limit);
    prefetch_resize(tier->ahead, prefetch_share(budget));
    writeback_resize(tier->outgoing, tier->buffer_bytes);
    collector_resize(tier->upkeep, tier->buffer_bytes, limit);
    if (tier->used) collector_wake(tier->upkeep, false);
}

status tier_drain(cold_tier *tier)
{
    prefetch_release(tier->ahead);
    return tier->own ? writeback_drain(tier->outgoing) : STATUS_OK;
}

void tier_settle(cold_tier *tier)
{
    if (tier->used) collector_settle(tier->upkeep, SETTLE_SECONDS);
}

status tier_compact(cold_tier *tier)
{
    TRY(tier_drain(tier));
    return tier->used ? collector_compact(tier->upkeep) : STATUS_OK;
}

status tier_take_failure(cold_tier *tier)
{
    return collector_take_failure(tier->upkeep);
}

/* ---- Checkpoints ---- */

size_t tier_memory_to_save(cold_tier *tier, uint64_t rows, uint64_t bytes)
{
    run_set *set = tier->own;
    size_t needed =
        MIN(bytes, 2 * tier->buffer_bytes) + MIN(16 * rows, 2 * locator_least_share(set->budget));
    size_t held = writeback_bytes(tier->outgoing);
    pthread_mutex_lock(&set->lock);
    held += locators_memory_bytes(set);
    pthread_mutex_unlock(&set->lock);
    /* The index is written beside the rows. */
    return needed - MIN(held, needed) + 2 * TABLE_WRITER_BYTES;
}

status tier_open_cut(cold_tier *tier)
{
    return writeback_open_cut(tier->outgoing);
}

row_record *tier_put_at_cut(cold_tier *tier, uint32_t table, uint64_t hash, size_t size)
{
    tier->spilled_bytes += sizeof(stored_row) + size;
    return writeback_put_earlier(tier->outgoing, table, hash, size);
}

void tier_expect_at_cut(const cold_tier *tier, uint32_t table, uint64_t hash)
{
    writeback_expect(tier->outgoing, table, hash, true);
}

bool tier_has_room(cold_tier *tier, size_t record_bytes)
{
    return writeback_has_room(tier->outgoing, record_bytes);
}

status tier_link_cut(cold_tier *tier, const char *folder)
{
    failure outcome;
    status result = writeback_write_earlier(tier->outgoing);
    failure_capture(&outcome, result == STATUS_OK ? directory_link_cut(tier->own, folder) : result);
    tier_give_up_cut(tier);
    return failure_raise(&outcome);
}

void tier_give_up_cut(cold_tier *tier)
{
    cut_close(tier->own);
    if (tier->used) collector_wake(tier->upkeep, false);
}

void tier_mark_shared(cold_tier *tier)
{
    blobs_mark_shared(tier->own->blobs);
}

#include "kvstore/disk/tier.h"

#include "kvstore/base/clock.h"
#include "kvstore/disk/directory.h"
#include "kvstore/disk/sorted_index.h"
#include "kvstore/disk/tier_parts.h"

#include <stdlib.h>

static const double SETTLE_SECONDS = 30;

/* ---- Creating ---- */

static status read_stored(void *state, uint32_t table, const uint64_t *hashes, size_t count,
                          uint64_t *addresses, char *rows, read_ring *ring)
{
    version *files;
    TRY(state_find(state, table, hashes, count, addresses, &files));
    status result = version_read(files, table, hashes, count, addresses, rows, ring);
    version_release(files);
    return result;
}

static void keep_live(void *state, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                      size_t count)
{
    state_keep_live(state, table, hashes, addresses, count);
}

static status first_snapshot(const disk_tier *tier, const stored_shard *adopted, snapshot **rows)
{
    if (adopted) return directory_load(tier->files, adopted, tier->tables, true, NULL, rows);
    version *none;
    TRY(version_create(tier->files, tier->tables, NULL, 0, 0, &none));
    return snapshot_create(none, NULL, NO_ADDRESS + 1, rows);
}

static status set_up(disk_tier *tier, const char *folder, const stored_shard *adopted)
{
    const disk_settings *settings = &tier->settings;
    snapshot *rows;
    TRY(files_create(folder, settings, false, &tier->files));
    TRY(first_snapshot(tier, adopted, &rows));
    TRY(state_create(rows, &tier->state));
    TRY(index_fit_filters(tier->state, filter_share(settings->budget)));
    prefetch_source source = {read_stored, keep_live, tier->state, tier->tables};
    TRY(prefetch_create(&source, prefetch_share(settings->budget), &tier->ahead));
    TRY(collector_create(tier->state, tier->files, settings, &tier->upkeep));
    return writeback_create(tier->state, tier->files, tier->tables, tier->upkeep,
                            write_buffer_share(settings), &tier->outgoing);
}

status tier_create(const char *folder, const disk_tables *tables, const disk_settings *settings,
                   const stored_shard *adopted, disk_tier **created)
{
    disk_tier *tier;
    TRY(ALLOC(tier, 1));
    *tier = (disk_tier){tables, *settings, .used = adopted != NULL,
                        .erasure_bytes = erased_share(settings->budget)};
    status result = set_up(tier, folder, adopted);
    if (result == STATUS_OK)
        *created = tier;
    else
        tier_destroy(tier);
    return result;
}

status tier_load(disk_tier *tier, const row_stream *stream)
{
    snapshot *rows;
    status result = state_snapshot(tier->state, true, &rows);
    if (result == STATUS_OK) result = snapshot_stream(rows, stream, NULL);
    if (result != STATUS_OK) snapshot_free(rows);
    TRY(result);
    state_replace_marks(tier->state, rows);
    collector_wake(tier->upkeep, true);
    return STATUS_OK;
}

void tier_destroy(disk_tier *tier)
{
    if (!tier) return;
    if (tier->state) state_interrupt(tier->state);
    prefetch_destroy(tier->ahead);
    writeback_destroy(tier->outgoing);
    collector_destroy(tier->upkeep);
    state_destroy(tier->state);
    files_close(tier->files);
    filter_free(&tier->erased.keys);
    filter_free(&tier->unpurged.keys);
    free(tier);
}

/* ---- Reading ---- */

bool tier_is_empty(const disk_tier *tier)
{
    return !tier->used;
}

/* Rules change while rows are read ahead, so they are applied as a call takes its rows. */
typedef struct fetch {
    const version *files;
    wanted_rows asked;
} fetch;

static status pass_unexpired(void *context, uint64_t tag, const row_record *record,
                             uint64_t address)
{
    const fetch *job = context;
    uint32_t table = job->asked.table;
    if (rules_expire(job->files->rules, table, &job->files->tables->shapes[table], address, record))
        return STATUS_OK;
    return job->asked.visit(job->asked.context, tag, record, address);
}

/* Leaves the rows that may exist, so that a new id costs no more than that. */
static void select_rows(disk_state *state, wanted_rows *wanted)
{
    size_t left = 0;
    for (size_t first = 0; first < wanted->count; first += PIECE_ROWS) {
        uint64_t hashes[PIECE_ROWS] = {0};
        size_t length = MIN(wanted->count - first, PIECE_ROWS);
        for (size_t i = 0; i < length; i++) hashes[i] = wanted->items[first + i].key;
        for (uint64_t selected = state_select(state, wanted->table, hashes, length); selected;
             selected &= selected - 1)
            wanted->items[left++] = wanted->items[first + (size_t)__builtin_ctzll(selected)];
    }
    wanted->count = left;
}

static status fetch_wanted(disk_tier *tier, fetch *job)
{
    TRY(writeback_read(tier->outgoing, job->files->rules, &job->asked));
    wanted_rows stored = {job->asked.table, job->asked.items, job->asked.count, pass_unexpired,
                          job};
    TRY(prefetch_take(tier->ahead, &stored));
    select_rows(tier->state, &stored);
    return prefetch_read(tier->ahead, &stored);
}

status tier_fetch_early(disk_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                        row_visitor visit, void *context)
{
    fetch job = {.asked = {table, .visit = visit, .context = context}};
    TRY(wanted_list(&job.asked, hashes, count));
    version *files = state_version(tier->state);
    job.files = files;
    status result = fetch_wanted(tier, &job);
    version_release(files);
    free(job.asked.items);
    return result;
}

status tier_fetch(disk_tier *tier, uint32_t table, const uint64_t *hashes, size_t count,
                  row_visitor visit, void *context)
{
    if (!count || tier_is_empty(tier)) return STATUS_OK;
    double started = monotonic_seconds();
    status result = tier_fetch_early(tier, table, hashes, count, visit, context);
    tier->wait_nanoseconds += (uint64_t)((monotonic_seconds() - started) * 1e9);
    return result;
}

status tier_prefetch(disk_tier *tier, uint32_t table, const uint64_t *hashes, size_t count)
{
    return !count || tier_is_empty(tier) ? STATUS_OK
                                         : prefetch_add(tier->ahead, table, hashes, count);
}

bool tier_list_prefetched(disk_tier *tier, uint32_t table, buffer *hashes, size_t *count)
{
    return prefetch_list(tier->ahead, table, hashes, count);
}

void tier_release(disk_tier *tier, uint32_t table, const uint64_t *hashes,
                  const uint64_t *addresses, size_t count)
{
    if (count) writeback_release(tier->outgoing, table, hashes, addresses, count);
}

status tier_list(disk_tier *tier, uint32_t table, hash_range *range, size_t limit, buffer *items,
                 size_t *count)
{
    /* The buffers come first, as rows move from them into files meanwhile. */
    TRY(writeback_list(tier->outgoing, table, *range, items, count));
    return state_list(tier->state, table, range, limit, items, count);
}

disk_usage tier_measure(disk_tier *tier)
{
    state_usage state = state_measure(tier->state);
    disk_usage usage = {.memory_bytes = state.index_memory_bytes + state.locator_bytes +
                                        state.marks_bytes + prefetch_held_bytes(tier->ahead) +
                                        (tier->has_erased ? tier->erasure_bytes : 0),
                        .wait_seconds = (double)tier->wait_nanoseconds * 1e-9,
                        .files = state.files,
                        .file_bytes = state.file_bytes,
                        .live_bytes = state.bytes.live,
                        .forgotten_rows = state.forgotten_rows};
    writeback_measure(tier->outgoing, &usage);
    files_measure(tier->files, &usage);
    return usage;
}

disk_rows tier_count(disk_tier *tier, uint32_t table)
{
    uint64_t buffered = writeback_count(tier->outgoing, table);
    disk_rows rows = state_count(tier->state, table);
    rows.only_on_disk += buffered;
    return rows;
}

/* ---- Writing ---- */

status tier_write(disk_tier *tier, uint32_t table, const row_change *changes, size_t count,
                  record_source fill, void *context)
{
    enum { ERASED_BITS_PER_KEY = 16 };
    bool erases = count && changes[0].kind == CHANGE_ERASE;
    if (erases && !tier->erased.keys.lines) {
        key_filter keys;
        TRY(filter_init(&keys, tier->erasure_bytes * 8 / ERASED_BITS_PER_KEY, ERASED_BITS_PER_KEY));
        tier->erased.keys = keys;
        tier->has_erased = true;
    }
    TRY(writeback_add(tier->outgoing, table, changes, count, fill, context));
    for (size_t i = 0; erases && i < count; i++)
        erasures_add(&tier->erased, table, changes[i].hash);
    tier->used = true;
    return STATUS_OK;
}

status tier_bound_memory(disk_tier *tier)
{
    return index_flush_if_due(tier->state, tier->settings.budget, true);
}

status tier_expire(disk_tier *tier, const expiry_rule *rules)
{
    if (tier_is_empty(tier)) return STATUS_OK;
    writeback_seal(tier->outgoing);
    TRY(state_add_rules(tier->state, rules));
    collector_wake(tier->upkeep, true);
    return STATUS_OK;
}

void tier_resize(disk_tier *tier, const disk_settings *settings)
{
    tier->settings.budget = settings->budget;
    tier->settings.limit = settings->limit;
    prefetch_resize(tier->ahead, prefetch_share(settings->budget));
    writeback_resize(tier->outgoing, write_buffer_share(settings));
    collector_resize(tier->upkeep, settings);
    if (tier->used) collector_wake(tier->upkeep, false);
}

status tier_drain(disk_tier *tier)
{
    prefetch_release(tier->ahead);
    return writeback_flush(tier->outgoing, true);
}

void tier_settle(disk_tier *tier)
{
    if (tier->used) collector_settle(tier->upkeep, SETTLE_SECONDS);
}

status tier_compact(disk_tier *tier)
{
    if (tier_is_empty(tier)) return STATUS_OK;
    TRY(tier_drain(tier));
    TRY(collector_purge(tier->upkeep, &(erasures){.of_all = true}));
    filter_free(&tier->erased.keys);
    filter_free(&tier->unpurged.keys);
    return STATUS_OK;
}

status tier_take_failure(disk_tier *tier)
{
    return collector_take_failure(tier->upkeep);
}

/* Filling a store from a checkpoint, in a stream, within its memory. */
#include "tbe/store/store.h"

#include <stdlib.h>

/* What is loaded of one table. Which rows fit goes by the hash's low half, so that they spread
 * evenly over the index. */
typedef struct table_load {
    double share;
    resident_counts marked;
} table_load;

/* About what RocksDB keeps in memory for each table file, once it has read it. */
enum { OPEN_FILE_BYTES = 16 * 1024 };

typedef struct loader {
    ebb_store *store;
    const chosen_checkpoint *chosen;
    bool rewriting; /* rows go from the checkpoint's databases into a new one */
    table_load *loads;
    uint64_t files_to_open; /* by the live database, as the rows stream */
    uint64_t file_bytes;    /* in those */
    int64_t room;
    uint32_t table; /* under way */
} loader;

static const char *path_of(const loader *job)
{
    return job->store->files.path.chars;
}

static hash_range own_range(const ebb_store *store)
{
    return store->routed ? owner_range(store->comm.rank, store->comm.ranks) : ALL_HASHES;
}

/* ---- What fits ---- */

static void count_marked(loader *job, uint32_t rank, const shard_manifest *shard)
{
    const ebb_store *store = job->store;
    hash_range held = manifest_range(&job->chosen->stored, rank);
    hash_range own = own_range(store);
    double overlap = ((double)(MIN(held.last, own.last) - MAX(held.first, own.first)) + 1) /
                     ((double)(held.last - held.first) + 1);
    for (uint32_t t = 0; t < store->shard.table_count; t++) {
        uint32_t number = store->shard.tables[t].number;
        if (number >= shard->table_count) continue;
        const resident_counts *marked = &shard->resident[number];
        job->loads[t].marked.admitted +=
            (uint64_t)(overlap * (double)MIN(marked->admitted, MAX_SLOT));
        job->loads[t].marked.unadmitted +=
            (uint64_t)(overlap * (double)MIN(marked->unadmitted, MAX_SLOT));
    }
}

static double marked_bytes(const loader *job, uint32_t t)
{
    const row_set *sets = job->store->shard.tables[t].sets;
    return (double)job->loads[t].marked.admitted * (double)row_set_row_bytes(&sets[SET_ADMITTED]) +
           (double)job->loads[t].marked.unadmitted *
               (double)row_set_row_bytes(&sets[SET_UNADMITTED]);
}

/* `keep` tables come first. The others get equal shares of what is left. */
static status plan_loads(loader *job)
{
    ebb_store *store = job->store;
    job->room = headroom_for_loading(&store->room) - (int64_t)job->files_to_open * OPEN_FILE_BYTES -
                (int64_t)tier_filter_bytes_for(store->shard.cold, job->file_bytes);
    double wanted[2] = {0, 0};
    for (uint32_t t = 0; t < store->shard.table_count; t++)
        wanted[store->policies[t].action == ACTION_KEEP] += marked_bytes(job, t);
    double room = (double)job->room;
    for (uint32_t t = 0; t < store->shard.table_count; t++) {
        const table_policy *policy = &store->policies[t];
        table_load *load = &job->loads[t];
        double share = policy->action == ACTION_KEEP ? room / (wanted[1] + 1)
                                                     : (room - wanted[1]) / (wanted[0] + 1);
        load->share = CLAMP(share, 0, 1);
        /* Rows come in key order, and would pile up in one end of an index that was still small. */
        row_set *sets = store->shard.tables[t].sets;
        TRY(row_set_reserve(&sets[SET_ADMITTED],
                            (size_t)(load->share * (double)load->marked.admitted)));
        TRY(row_set_reserve(&sets[SET_UNADMITTED],
                            (size_t)(load->share * (double)load->marked.unadmitted)));
    }
    return STATUS_OK;
}

/* Sets *loaded to whether the row went into memory. */
static status load_row(loader *job, uint64_t hash, const row_record *record, bool *loaded)
{
    row_table *table = &job->store->shard.tables[job->table];
    row_set *set = &table->sets[record_weights(record) ? SET_ADMITTED : SET_UNADMITTED];
    uint32_t slot;
    *loaded = false;
    if (!(record->flags & RECORD_RESIDENT) || job->room <= 0 ||
        (double)(uint32_t)hash >= job->loads[job->table].share * 0x1p32)
        return STATUS_OK;
    /* Ranks that routed their own ids can each have held one. */
    for (int which = 0; !job->chosen->stored.by_owner && which < SETS; which++)
        if (!row_set_find(&table->sets[which], &hash, 1, &slot)) return STATUS_OK;
    TRY(row_set_reserve(set, 1));
    row_meta *meta = table_add_record(table, hash, record);
    if (job->store->readonly) meta->usage.last.step = 0; /* see serving.h */
    job->room -= (int64_t)row_set_row_bytes(set);
    *loaded = true;
    return STATUS_OK;
}

/* ---- Streaming ---- */

static status load_batch(loader *job, const record_map *rows, const expiry_rule *rule)
{
    const row_table *table = &job->store->shard.tables[job->table];
    for (size_t i = 0; i < rows->count; i++) {
        map_entry *entry = record_map_entry(rows, i);
        row_record *record = record_map_record(rows, entry);
        bool loaded = false;
        if (record_has_expired(rule, table_shape(table), record))
            entry->size = 0;
        else
            TRY(load_row(job, entry->hash, record, &loaded));
        if (loaded || !entry->size || !(record->flags & RECORD_RESIDENT)) continue;
        record->flags &= ~(uint32_t)RECORD_RESIDENT;
        if (job->rewriting || job->store->readonly) continue;
        resident_counts *left = &job->store->files.left_behind[table->number];
        ++*(record_weights(record) ? &left->admitted : &left->unadmitted);
    }
    return STATUS_OK;
}

/* Expired rows are deleted for good, since the policy that expired them may have changed. */
static status take_batch(void *context, const record_map *rows, const expiry_rule *rule)
{
    loader *job = context;
    cold_tier *cold = job->store->shard.cold;
    TRY(load_batch(job, rows, rule));
    if (job->store->readonly) return STATUS_OK;
    if (!job->rewriting) TRY(tier_note_stored(cold, rows));

    size_t writes = 0;
    for (size_t i = 0; i < rows->count; i++)
        writes += job->rewriting == (record_map_entry(rows, i)->size != 0);
    if (!writes) return STATUS_OK;
    TRY(tier_write_begin(cold, writes, job->rewriting ? rows->record_bytes : 0));
    for (size_t i = 0; i < rows->count; i++) {
        const map_entry *entry = record_map_entry(rows, i);
        if (job->rewriting && entry->size)
            memcpy(tier_put(cold, entry->table, entry->hash, entry->size),
                   record_map_record(rows, entry), entry->size);
        else if (!job->rewriting && !entry->size)
            tier_delete(cold, entry->table, entry->hash);
    }
    tier_write_end(cold);
    return STATUS_OK;
}

static status stream_tables(loader *job, cold_tier *source)
{
    ebb_store *store = job->store;
    hash_range own = own_range(store);
    for (job->table = 0; job->table < store->shard.table_count; job->table++) {
        uint32_t number = store->shard.tables[job->table].number;
        if (number < job->chosen->stored.table_count)
            TRY(tier_stream(source, number, own.first, own.last, take_batch, job));
    }
    return STATUS_OK;
}

/* The same ranks as before: the live database starts as a clone of this rank's shard. */
static status adopt_shard(loader *job)
{
    ebb_store *store = job->store;
    const manifest *stored = &job->chosen->stored;
    shard_ancestor *ancestor = &store->files.ancestor;
    uint32_t rank = store->comm.rank;
    ancestor->id = job->chosen->id;
    TRY(checkpoint_read_shard(path_of(job), ancestor->id, stored, rank, &ancestor->shard));
    TRY(checkpoint_verify_shard(path_of(job), ancestor->id, rank, &ancestor->shard, NULL));
    TRY(checkpoint_clone_shard(path_of(job), ancestor->id, rank, &ancestor->shard,
                               store->files.database.chars));
    TRY(tier_adopt(store->shard.cold));
    checkpoint_restore_state(store, stored, &ancestor->shard);
    count_marked(job, rank, &ancestor->shard);
    job->files_to_open = ancestor->shard.file_count;
    job->file_bytes = shard_manifest_bytes(&ancestor->shard);
    TRY(plan_loads(job));

    for (uint32_t number = 0; number < stored->table_count; number++)
        tier_set_rule(store->shard.cold, number, &ancestor->shard.rules[number]);
    return stream_tables(job, store->shard.cold);
}

static status rewrite_shard(loader *job, uint32_t rank)
{
    checkpoint_view view = {0};
    status result = view_open(job->store, job->chosen, rank, rank, NULL, &view);
    if (result == STATUS_OK) result = stream_tables(job, view.cold);
    view_close(&view);
    return result;
}

/* Other ranks than before: RocksDB cannot take in its own files, so the rows are written anew. */
static status reshard(loader *job)
{
    ebb_store *store = job->store;
    const manifest *stored = &job->chosen->stored;
    if (!stored->by_owner || (store->config.caller_routes && store->comm.ranks > 1))
        return FAIL(
            STATUS_INCOMPATIBLE,
            "the checkpoint was written by %u ranks with `routing: %s`, and cannot be resumed "
            "by %u with `routing: %s`: only `auto` knows where a row belongs",
            stored->ranks, stored->by_owner ? "auto" : "caller", store->comm.ranks,
            store->config.caller_routes ? "caller" : "auto");
    uint32_t first = hash_owner(own_range(store).first, stored->ranks);
    uint32_t last = hash_owner(own_range(store).last, stored->ranks);
    uint32_t second = 0;
    uint64_t bytes = 0;
    for (uint32_t rank = first; rank <= last; rank++) {
        shard_manifest shard;
        status result = checkpoint_read_shard(path_of(job), job->chosen->id, stored, rank, &shard);
        if (result == STATUS_OK) {
            count_marked(job, rank, &shard);
            checkpoint_restore_state(store, stored, &shard);
            second = MAX(second, shard.second);
            bytes += shard_manifest_bytes(&shard);
        }
        shard_manifest_free(&shard);
        TRY(result);
    }
    store->shard.now.second = second;
    job->file_bytes = bytes / (last - first + 1) * stored->ranks / store->comm.ranks;
    job->files_to_open = job->file_bytes / tier_file_bytes(store->shard.cold);
    TRY(plan_loads(job));
    job->rewriting = true;
    for (uint32_t rank = first; rank <= last; rank++) TRY(rewrite_shard(job, rank));
    return STATUS_OK;
}

static status restore_rows(loader *job)
{
    ebb_store *store = job->store;
    const manifest *stored = &job->chosen->stored;
    if (store->readonly) {
        const checkpoint_view *view = &store->serving.view;
        for (uint32_t i = 0; i < view->shard_count; i++)
            count_marked(job, view->first_rank + i, &view->shards[i]);
        TRY(plan_loads(job));
        return stream_tables(job, store->shard.cold);
    }
    bool same_ranks = stored->ranks == store->comm.ranks && (stored->by_owner || !store->routed);
    return same_ranks ? adopt_shard(job) : reshard(job);
}

static status restore(ebb_store *store, const chosen_checkpoint *chosen)
{
    loader job = {.store = store, .chosen = chosen};
    TRY(ALLOC(job.loads, store->shard.table_count));
    status result = restore_rows(&job);
    free(job.loads);
    for (uint32_t t = 0; t < store->shard.table_count; t++)
        table_trim(&store->shard.tables[t], true);
    return result == STATUS_CORRUPT ? checkpoint_advise(store->files.path.chars, chosen->id, result)
                                    : result;
}

status restore_reader_cache(ebb_store *store, const chosen_checkpoint *chosen)
{
    TRY(restore(store, chosen));
    return headroom_fit_cache(&store->room);
}

static status create_tier(ebb_store *store)
{
    row_shard *shard = &store->shard;
    row_shape *shapes;
    TRY(ALLOC(shapes, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++)
        shapes[shard->tables[t].number] = *table_shape(&shard->tables[t]);
    tier_options options = {shapes, shard->table_count, (size_t)monitor_budget(&store->monitor)};
    status result = tier_create(store->files.database.chars, &options, &shard->cold);
    free(shapes);
    return result;
}

static status number_tables(ebb_store *store, const chosen_checkpoint *chosen)
{
    uint32_t *numbers;
    TRY(ALLOC(numbers, store->shard.table_count));
    status result = checkpoint_match_tables(store, chosen, numbers);
    for (uint32_t t = 0; t < store->shard.table_count; t++)
        store->shard.tables[t].number = numbers[t];
    free(numbers);
    return result;
}

status restore_trainer(ebb_store *store, const chosen_checkpoint *chosen)
{
    store_files *files = &store->files;
    file_path parent;
    if (store->config.scratch)
        TRY(path_absolute(&parent, store->config.scratch));
    else if (files->has_path)
        TRY(path_format(&parent, "%s/scratch", files->path.chars));
    else
        TRY(path_absolute(&parent, temporary_folder()));
    TRY(number_tables(store, chosen));
    TRY(scratch_create(parent.chars, meminfo_host(store->memory), &files->scratch));
    TRY(path_format(&files->database, "%s/rows", files->scratch.path.chars));
    TRY(ALLOC(files->left_behind, store->shard.table_count));
    TRY(create_tier(store));
    if (!chosen->id.serial) return STATUS_OK;

    TRY(restore(store, chosen));
    for (uint32_t number = 0; number < chosen->stored.table_count; number++)
        tier_set_rule(store->shard.cold, number, &(expiry_rule){0});
    return monitor_shed_buffers(&store->monitor);
}

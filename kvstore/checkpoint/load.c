#include "kvstore/checkpoint/load.h"

#include "kvstore/memory/table.h"

/* About what RocksDB keeps in memory for each table file, once it has read it. */
enum { OPEN_FILE_BYTES = 16 * 1024 };

/* ---- Picking the source ---- */

static void count_marked(row_load *load, uint32_t rank, const shard_manifest *stored)
{
    hash_range held = manifest_range(&load->chosen->stored, rank);
    hash_range own = load->shard->owned;
    double overlap = ((double)(MIN(held.last, own.last) - MAX(held.first, own.first)) + 1) /
                     ((double)(held.last - held.first) + 1);
    for (uint32_t t = 0; t < load->shard->table_count; t++) {
        uint32_t number = load->shard->tables[t].number;
        if (number >= stored->table_count) continue;
        const resident_counts *marked = &stored->resident[number];
        resident_counts *sum = &load->tables[t].marked;
        sum->admitted += (uint64_t)(overlap * (double)MIN(marked->admitted, MAX_SLOT));
        sum->unadmitted += (uint64_t)(overlap * (double)MIN(marked->unadmitted, MAX_SLOT));
    }
    load->state = (shard_manifest){.step = stored->step,
                                   .updates = stored->updates,
                                   .clock_started = stored->clock_started,
                                   .second = MAX(load->state.second, stored->second),
                                   .clock_origin = stored->clock_origin};
}

status load_from_own_shard(row_load *load, uint32_t rank)
{
    const chosen_checkpoint *chosen = load->chosen;
    shard_manifest *stored = &load->database->ancestor.shard;
    load->database->ancestor.id = chosen->id;
    TRY(checkpoint_read_shard(chosen->path, chosen->id, &chosen->stored, rank, stored));
    TRY(checkpoint_verify_shard(chosen->path, chosen->id, rank, stored, NULL));
    TRY(checkpoint_clone_shard(chosen->path, chosen->id, rank, stored,
                               load->database->folder.chars));
    TRY(tier_adopt(load->shard->cold));
    count_marked(load, rank, stored);
    load->files_to_open = stored->file_count;
    load->file_bytes = shard_manifest_bytes(stored);
    for (uint32_t number = 0; number < stored->table_count; number++)
        tier_set_rule(load->shard->cold, number, &stored->rules[number]);
    return STATUS_OK;
}

status load_from_owners(row_load *load)
{
    const chosen_checkpoint *chosen = load->chosen;
    uint32_t ranks = chosen->stored.ranks;
    load->rewriting = true;
    load->first_rank = hash_owner(load->shard->owned.first, ranks);
    load->last_rank = hash_owner(load->shard->owned.last, ranks);
    uint64_t bytes = 0;
    for (uint32_t rank = load->first_rank; rank <= load->last_rank; rank++) {
        shard_manifest stored;
        status result =
            checkpoint_read_shard(chosen->path, chosen->id, &chosen->stored, rank, &stored);
        if (result == STATUS_OK) {
            count_marked(load, rank, &stored);
            bytes += shard_manifest_bytes(&stored);
        }
        shard_manifest_free(&stored);
        TRY(result);
    }
    load->file_bytes =
        bytes / (load->last_rank - load->first_rank + 1) * ranks / load->shard->ranks;
    load->files_to_open = load->file_bytes / tier_file_bytes(load->shard->cold);
    return STATUS_OK;
}

void load_from_view(row_load *load, const checkpoint_view *view)
{
    for (uint32_t i = 0; i < view->shard_count; i++)
        count_marked(load, view->first_rank + i, &view->shards[i]);
}

/* ---- What fits ---- */

/* The tables that come `first` get what they need. The others get equal shares of what is left. */
static status divide_room(row_load *load)
{
    row_shard *shard = load->shard;
    double wanted[2] = {0, 0};
    for (uint32_t t = 0; t < shard->table_count; t++) {
        const row_set *sets = shard->tables[t].sets;
        const resident_counts *marked = &load->tables[t].marked;
        wanted[load->tables[t].first] +=
            (double)(marked->admitted * row_set_row_bytes(&sets[SET_ADMITTED]) +
                     marked->unadmitted * row_set_row_bytes(&sets[SET_UNADMITTED]));
    }
    double room = (double)load->room;
    for (uint32_t t = 0; t < shard->table_count; t++) {
        table_quota *part = &load->tables[t];
        double share = part->first ? room / (wanted[1] + 1) : (room - wanted[1]) / (wanted[0] + 1);
        part->share = CLAMP(share, 0, 1);
        /* Rows come in key order, and would pile up in one end of an index that was still small. */
        row_set *sets = shard->tables[t].sets;
        TRY(row_set_reserve(&sets[SET_ADMITTED],
                            (size_t)(part->share * (double)part->marked.admitted)));
        TRY(row_set_reserve(&sets[SET_UNADMITTED],
                            (size_t)(part->share * (double)part->marked.unadmitted)));
    }
    return STATUS_OK;
}

/* Sets *loaded to whether the row went into memory. The hash's low half picks the rows that fit, so
 * that they spread evenly over the index. */
static status load_row(row_load *load, uint64_t hash, const row_record *record, bool *loaded)
{
    row_table *table = &load->shard->tables[load->table];
    uint32_t slot;
    *loaded = false;
    if (!(record->flags & RECORD_RESIDENT) || load->room <= 0 ||
        (double)(uint32_t)hash >= load->tables[load->table].share * 0x1p32)
        return STATUS_OK;
    /* Ranks that routed their own ids can each have held the row. */
    for (int which = 0; !load->chosen->stored.by_owner && which < SETS; which++)
        if (!row_set_find(&table->sets[which], &hash, 1, &slot)) return STATUS_OK;
    row_meta *meta;
    TRY(table_load(table, hash, record, &meta));
    if (!load->database) meta->usage.last.step = load->shard->fills;
    load->room -= (int64_t)row_set_row_bytes(table_set_of(table, record));
    *loaded = true;
    return STATUS_OK;
}

/* ---- Streaming ---- */

static status load_batch(row_load *load, const record_map *rows, const expiry_rule *rule)
{
    const row_table *table = &load->shard->tables[load->table];
    for (size_t i = 0; i < rows->count; i++) {
        map_entry *entry = record_map_entry(rows, i);
        row_record *record = record_map_record(rows, entry);
        bool loaded = false;
        if (record_has_expired(rule, table_shape(table), record))
            entry->size = 0;
        else
            TRY(load_row(load, entry->hash, record, &loaded));
        if (loaded || !entry->size || !(record->flags & RECORD_RESIDENT)) continue;
        record->flags &= ~(uint32_t)RECORD_RESIDENT;
        if (load->rewriting || !load->database) continue;
        resident_counts *left = &load->database->left_behind[table->number];
        ++*(record_weights(record) ? &left->admitted : &left->unadmitted);
    }
    return STATUS_OK;
}

/* Expired rows are deleted for good, since the policy that expired them may have changed. */
static status take_batch(void *context, const record_map *rows, const expiry_rule *rule)
{
    row_load *load = context;
    cold_tier *cold = load->shard->cold;
    TRY(load_batch(load, rows, rule));
    if (!load->database) return STATUS_OK;
    if (!load->rewriting) TRY(tier_note_stored(cold, rows));

    size_t writes = 0;
    for (size_t i = 0; i < rows->count; i++)
        writes += load->rewriting == (record_map_entry(rows, i)->size != 0);
    if (!writes) return STATUS_OK;
    TRY(tier_write_begin(cold, writes, load->rewriting ? rows->record_bytes : 0));
    for (size_t i = 0; i < rows->count; i++) {
        const map_entry *entry = record_map_entry(rows, i);
        if (load->rewriting && entry->size)
            memcpy(tier_put(cold, entry->table, entry->hash, entry->size),
                   record_map_record(rows, entry), entry->size);
        else if (!load->rewriting && !entry->size)
            tier_delete(cold, entry->table, entry->hash);
    }
    tier_write_end(cold);
    return STATUS_OK;
}

static status stream_tables(row_load *load, cold_tier *source)
{
    const row_shard *shard = load->shard;
    for (load->table = 0; load->table < shard->table_count; load->table++) {
        uint32_t number = shard->tables[load->table].number;
        if (number < load->chosen->stored.table_count)
            TRY(tier_stream(source, number, shard->owned.first, shard->owned.last, take_batch,
                            load));
    }
    return STATUS_OK;
}

static status rewrite_shard(row_load *load, uint32_t rank)
{
    checkpoint_view view = {0};
    status result = view_open(load->chosen, rank, rank, load->budget, NULL, &view);
    if (result == STATUS_OK) result = stream_tables(load, view.cold);
    view_close(&view);
    return result;
}

status load_rows(row_load *load, int64_t room)
{
    row_shard *shard = load->shard;
    load->room = room - (int64_t)(load->files_to_open * OPEN_FILE_BYTES +
                                  tier_filter_bytes_for(shard->cold, load->file_bytes));
    TRY(divide_room(load));
    if (!load->rewriting) TRY(stream_tables(load, shard->cold));
    for (uint32_t rank = load->first_rank; load->rewriting && rank <= load->last_rank; rank++)
        TRY(rewrite_shard(load, rank));
    for (uint32_t t = 0; t < shard->table_count; t++) {
        shard_trim(shard, t, true);
        /* The rows that the checkpoint's rules had expired are deleted by now. */
        if (load->database && shard->tables[t].number < load->chosen->stored.table_count)
            shard_expire_on_disk(shard, t, &(expiry_rule){0});
    }
    return STATUS_OK;
}

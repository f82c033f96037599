#include "kvstore/checkpoint/load.h"

#include "kvstore/memory/fill.h"

#include <stdlib.h>

enum { BOUND_EVERY_ROWS = 1024 };

/* ---- Picking the source ---- */

static void count_marked(row_load *load, uint32_t rank, const shard_manifest *stored)
{
    hash_range held = manifest_range(&load->chosen->stored, rank);
    hash_range own = load->shard->owned;
    double overlap = ((double)(MIN(held.last, own.last) - MAX(held.first, own.first)) + 1) /
                     ((double)(held.last - held.first) + 1);
    for (uint32_t t = 0; t < load->shard->table_count; t++) {
        uint32_t number = load->tables[t].source;
        if (number == NO_TABLE) continue;
        const resident_counts *marked = &stored->resident[number];
        resident_counts *sum = &load->tables[t].marked;
        sum->admitted += (uint64_t)(overlap * (double)MIN(marked->admitted, MAX_SLOT));
        sum->unadmitted += (uint64_t)(overlap * (double)MIN(marked->unadmitted, MAX_SLOT));
    }
    load->state =
        (shard_manifest){.step = stored->step,
                         .updates = stored->updates,
                         .clock_started = stored->clock_started,
                         .second = MAX(load->state.second, stored->second),
                         .clock_origin = stored->clock_origin,
                         .trainer_peak = MAX(load->state.trainer_peak, stored->trainer_peak),
                         .purged_at = MAX(load->state.purged_at, stored->purged_at)};
}

static status plan_rewriting(row_load *load, uint32_t first_rank, uint32_t last_rank)
{
    const chosen_checkpoint *chosen = load->chosen;
    load->rewriting = true;
    load->first_rank = first_rank;
    load->last_rank = last_rank;
    uint64_t bytes = 0;
    for (uint32_t rank = first_rank; rank <= last_rank; rank++) {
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
        bytes / (last_rank - first_rank + 1) * chosen->stored.ranks / load->shard->ranks;
    return STATUS_OK;
}

status load_from_own_shard(row_load *load, uint32_t rank)
{
    const chosen_checkpoint *chosen = load->chosen;
    if (chosen->stored.version == 1 || load->convert) return plan_rewriting(load, rank, rank);
    TRY(database_adopt(load->database, load->shard, chosen, rank));
    count_marked(load, rank, &load->database->ancestor.shard);
    return STATUS_OK;
}

status load_from_owners(row_load *load)
{
    uint32_t ranks = load->chosen->stored.ranks;
    return plan_rewriting(load, hash_owner(load->shard->owned.first, ranks),
                          hash_owner(load->shard->owned.last, ranks));
}

void load_from_reader(row_load *load, const checkpoint_reader *served)
{
    for (uint32_t i = 0; i < served->shard_count; i++)
        count_marked(load, served->first_rank + i, &served->shards[i]);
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
        /* Rows come in the order of a sweep, and would pile up in one end of an index that was
         * still small. */
        row_set *sets = shard->tables[t].sets;
        if (part->source == NO_TABLE) continue;
        TRY(row_set_reserve(&sets[SET_ADMITTED],
                            (size_t)(part->share * (double)part->marked.admitted)));
        TRY(row_set_reserve(&sets[SET_UNADMITTED],
                            (size_t)(part->share * (double)part->marked.unadmitted)));
    }
    return STATUS_OK;
}

/* Leaves *resident set only if the row went into memory. The hash's low half picks the rows that
 * fit, so that they spread evenly over the index. */
static status load_row(void *context, const streamed_row *row, bool *resident)
{
    row_load *load = context;
    uint32_t t = load->table_of_number[row->table];
    *resident = *resident && t != NO_TABLE && load->room > 0 &&
                (double)(uint32_t)row->hash < load->tables[t].share * 0x1p32;
    if (!*resident) return STATUS_OK;
    row_table *table = &load->shard->tables[t];
    row_meta *meta;
    TRY(table_load(table, row->hash, row->record, &meta));
    if (!load->database) fill_label(meta, (uint32_t)row->address, load->shard->cache_clock);
    load->room -= (int64_t)row_set_row_bytes(table_set_of(table, row->record));
    return STATUS_OK;
}

/* ---- Streaming ---- */

typedef struct rewritten_row {
    row_change change;
    const row_record *record;
} rewritten_row;

static void copy_record(void *row, size_t index, row_record *copy)
{
    (void)index;
    const rewritten_row *from = row;
    memcpy(copy, from->record, from->change.size);
    copy->flags &= RECORD_HAS_VECTOR;
}

static status rewrite_row(void *context, const streamed_row *stored, bool *resident)
{
    row_load *load = context;
    disk_tier *tier = load->shard->tier;
    streamed_row converted = *stored, *row = &converted;
    if (load->convert) TRY(load->convert(load->conversion, row));
    if (row->table == NO_TABLE) return STATUS_OK;
    TRY(load_row(load, row, resident));
    size_t size =
        record_size(&load->database->tables.shapes[row->table], record_weights(row->record));
    rewritten_row written = {{row->hash, (uint32_t)size, *resident ? CHANGE_LOAD : CHANGE_SPILL},
                             row->record};
    TRY(tier_write(tier, row->table, &written.change, 1, copy_record, &written));
    return ++load->rewritten % BOUND_EVERY_ROWS ? STATUS_OK : tier_bound_memory(tier);
}

static status rewrite_shard(row_load *load, uint32_t rank)
{
    checkpoint_reader source = {.only_streamed = true};
    row_stream stream = {load->shard->owned, .visit = rewrite_row, .context = load};
    status result =
        checkpoint_reader_open(load->chosen, rank, rank, &load->settings, NULL, &source);
    if (result == STATUS_OK) result = reader_stream(source.rows, &stream, NULL);
    checkpoint_reader_close(&source);
    return result;
}

static status stream_rows(row_load *load)
{
    const row_shard *shard = load->shard;
    uint32_t numbers = MAX(load->chosen->stored.table_count, shard->table_count);
    TRY(ALLOC(load->table_of_number, numbers));
    memset(load->table_of_number, 0xff, numbers * sizeof *load->table_of_number);
    for (uint32_t t = 0; t < shard->table_count; t++)
        load->table_of_number[shard->tables[t].number] = t;
    row_stream resident = {shard->owned, .only_resident = true, .visit = load_row, .context = load};
    if (shard->reader) return reader_stream(shard->reader, &resident, NULL);
    if (!load->rewriting) return tier_load(shard->tier, &resident);
    for (uint32_t rank = load->first_rank; rank <= load->last_rank; rank++)
        TRY(rewrite_shard(load, rank));
    return STATUS_OK;
}

status load_rows(row_load *load, int64_t room)
{
    row_shard *shard = load->shard;
    load->room =
        room - (load->rewriting ? (int64_t)view_memory_to_load(shard->tier, load->file_bytes) : 0);
    TRY(divide_room(load));
    status result = stream_rows(load);
    free(load->table_of_number);
    TRY(result);
    for (uint32_t t = 0; t < shard->table_count; t++) shard_trim(shard, t, true);
    if (shard->reader) reader_end_loading(shard->reader);
    return STATUS_OK;
}

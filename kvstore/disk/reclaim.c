#include "kvstore/disk/reclaim.h"

#include "kvstore/base/alloc.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/threads.h"

#include <stdlib.h>

enum { SAMPLE_ROWS = 256 };

typedef struct table_debt {
    bool due;
    uint64_t deletions; /* since the last compaction */
    expiry_rule rule;
} table_debt;

struct reclaimer {
    disk_db *db;
    const row_shape *shapes;
    uint32_t table_count;

    background thread;
    table_debt *debts;
    uint32_t unfinished; /* tables that are due, or being looked at */
};

typedef struct sample {
    const row_shape *shape;
    const expiry_rule *rule;
    size_t rows, expired;
} sample;

static status count_expired(void *context, uint64_t hash, const row_record *record)
{
    (void)hash;
    sample *seen = context;
    seen->rows++;
    seen->expired += record_has_expired(seen->rule, seen->shape, record);
    return STATUS_OK;
}

static bool is_worth_compacting(const reclaimer *self, uint32_t table, const table_debt *debt)
{
    const row_shape *shape = &self->shapes[table];
    uint64_t deleted_bytes = debt->deletions * record_size(shape, true);
    if (deleted_bytes && 4 * deleted_bytes >= disk_table_bytes(self->db, table)) return true;
    if (!expiry_is_set(&debt->rule.limits)) return false;
    /* Keys are hashes, so the first rows are a fair sample. */
    sample seen = {shape, &debt->rule, 0, 0};
    (void)disk_scan(self->db, table, 0, UINT64_MAX, SAMPLE_ROWS, count_expired, &seen);
    return seen.expired && 4 * seen.expired >= seen.rows;
}

static void *reclaim(void *argument)
{
    reclaimer *self = argument;
    pthread_mutex_lock(&self->thread.lock);
    for (uint32_t table = 0; !self->thread.stopping; table = (table + 1) % self->table_count) {
        if (!self->unfinished) background_wait(&self->thread);
        table_debt debt = self->debts[table];
        if (!debt.due) continue;
        self->debts[table].due = false;

        pthread_mutex_unlock(&self->thread.lock);
        bool compacting = is_worth_compacting(self, table, &debt);
        if (compacting) disk_compact(self->db, table);
        pthread_mutex_lock(&self->thread.lock);

        if (compacting) self->debts[table].deletions -= debt.deletions;
        self->unfinished--;
        background_notify(&self->thread);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

status reclaimer_create(disk_db *db, const row_shape *shapes, uint32_t table_count,
                        reclaimer **created)
{
    reclaimer *self;
    TRY(ALLOC(self, 1));
    *self = (reclaimer){.db = db, .shapes = shapes, .table_count = table_count};
    background_init(&self->thread);
    *created = self;
    return ALLOC(self->debts, table_count);
}

void reclaimer_destroy(reclaimer *self)
{
    if (!self) return;
    background_destroy(&self->thread);
    free(self->debts);
    free(self);
}

static void mark_due(reclaimer *self, uint32_t table)
{
    /* Without a thread the space only comes back later, by ordinary compaction. */
    if (self->debts[table].due || background_start(&self->thread, 1, reclaim, self) != STATUS_OK)
        return;
    self->debts[table].due = true;
    self->unfinished++;
    background_notify(&self->thread);
}

void reclaimer_note_written(reclaimer *self, const record_map *rows)
{
    pthread_mutex_lock(&self->thread.lock);
    for (size_t i = 0; i < rows->count; i++) {
        const map_entry *entry = record_map_entry(rows, i);
        if (entry->size) continue;
        self->debts[entry->table].deletions++;
        mark_due(self, entry->table);
    }
    pthread_mutex_unlock(&self->thread.lock);
}

void reclaimer_note_rule(reclaimer *self, uint32_t table, const expiry_rule *rule)
{
    pthread_mutex_lock(&self->thread.lock);
    self->debts[table].rule = *rule;
    mark_due(self, table);
    pthread_mutex_unlock(&self->thread.lock);
}

void reclaimer_wait(reclaimer *self, double seconds)
{
    double deadline = monotonic_seconds() + seconds;
    pthread_mutex_lock(&self->thread.lock);
    while (self->unfinished && background_wait_for(&self->thread, deadline - monotonic_seconds())) {
    }
    pthread_mutex_unlock(&self->thread.lock);
}

#include "kvstore/disk/rocksdb/disk_expiry.h"

#include "kvstore/base/alloc.h"
#include "kvstore/disk/rocksdb/disk_key.h"

#include <stdlib.h>

/* Each compaction gets one, with an aligned place for a record. */
typedef struct expiry_filter {
    disk_expiry *owner;
    uint32_t table;
    expiry_rule rule;
    buffer record;
} expiry_filter;

static unsigned char filter_expired(void *state, int level, const char *key, size_t key_size,
                                    const char *value, size_t size, char **new_value,
                                    size_t *new_size, unsigned char *changed)
{
    (void)level, (void)new_value, (void)new_size, (void)changed;
    expiry_filter *filter = state;
    uint32_t table;
    uint64_t hash;
    if (!filter || !parse_key(key, key_size, &table, &hash) || table >= filter->owner->table_count)
        return false;
    if (table != filter->table) {
        filter->table = table;
        pthread_mutex_lock(&filter->owner->lock);
        filter->rule = filter->owner->rules[table];
        pthread_mutex_unlock(&filter->owner->lock);
    }
    const row_shape *shape = &filter->owner->shapes[table];
    if (!expiry_is_set(&filter->rule.limits) || !record_is_valid(shape, value, size) ||
        buffer_reserve(&filter->record, size) != STATUS_OK)
        return false;
    memcpy(filter->record.data, value, size);
    return record_has_expired(&filter->rule, shape, filter->record.data);
}

static void filter_destroy(void *state)
{
    expiry_filter *filter = state;
    if (filter) buffer_free(&filter->record);
    free(filter);
}

static const char *filter_name(void *state)
{
    (void)state;
    return "ebbkv.expiry";
}

static bool any_rule_is_set(disk_expiry *self)
{
    bool any = false;
    pthread_mutex_lock(&self->lock);
    for (uint32_t t = 0; t < self->table_count; t++) any |= expiry_is_set(&self->rules[t].limits);
    pthread_mutex_unlock(&self->lock);
    return any;
}

static rocksdb_compactionfilter_t *filter_create(void *self, rocksdb_compactionfiltercontext_t *job)
{
    (void)job;
    if (!any_rule_is_set(self)) return NULL;
    expiry_filter *filter;
    if (ALLOC(filter, 1) == STATUS_OK)
        *filter = (expiry_filter){.owner = self, .table = UINT32_MAX};
    return rocksdb_compactionfilter_create(filter, filter_destroy, filter_expired, filter_name);
}

static void factory_destroy(void *self)
{
    (void)self;
}

status disk_expiry_init(disk_expiry *self, const row_shape *shapes, uint32_t table_count,
                        rocksdb_options_t *options)
{
    *self = (disk_expiry){.shapes = shapes, .table_count = table_count};
    TRY(ALLOC(self->rules, table_count));
    pthread_mutex_init(&self->lock, NULL);
    rocksdb_options_set_compaction_filter_factory(
        options,
        rocksdb_compactionfilterfactory_create(self, factory_destroy, filter_create, filter_name));
    return STATUS_OK;
}

void disk_expiry_free(disk_expiry *self)
{
    if (self->rules) pthread_mutex_destroy(&self->lock);
    free(self->rules);
}

void disk_expiry_set(disk_expiry *self, uint32_t table, const expiry_rule *rule)
{
    pthread_mutex_lock(&self->lock);
    self->rules[table] = *rule;
    pthread_mutex_unlock(&self->lock);
}

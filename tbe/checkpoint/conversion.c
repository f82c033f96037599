#include "tbe/checkpoint/conversion.h"

#include "tbe/batch/write.h"
#include "tbe/config/inherit.h"
#include "tbe/config/words.h"
#include "tbe/kernels/kernels.h"

#include <inttypes.h>
#include <stdlib.h>

const char *pairs_find(pair_list list, const char *name)
{
    for (size_t i = 0; i < list.count; i++)
        if (strcmp(list.pairs[i].name, name) == 0) return list.pairs[i].value;
    return NULL;
}

status pairs_check(pair_list list, const char *what)
{
    for (size_t i = 0; i < list.count; i++) {
        if (!list.pairs || !list.pairs[i].name || !list.pairs[i].value)
            return FAIL(STATUS_INVALID_ARGUMENT, "%s holds a NULL", what);
        if (pairs_find((pair_list){list.pairs, i}, list.pairs[i].name))
            return FAIL(STATUS_INVALID_ARGUMENT, "%s has \"%.255s\" twice", what,
                        list.pairs[i].name);
    }
    return STATUS_OK;
}

/* ---- Tables ---- */

status conversion_find_source(const manifest *stored, const char *name, uint32_t *number)
{
    *number = manifest_find_table(stored, name);
    if (*number != NO_TABLE) return STATUS_OK;
    nearest_name nearest = {.typed = name};
    for (uint32_t i = 0; i < stored->table_count; i++)
        nearest_name_offer(&nearest, stored->tables[i].name);
    return FAIL(STATUS_INVALID_ARGUMENT, "there is no table \"%.255s\" in the checkpoint. %s%s%s",
                name, nearest.name ? "Did you mean " : "`ebbkv info` lists them",
                nearest.name ? nearest.name : "", nearest.name ? "?" : ".");
}

static status pair_up(conversion *self, uint32_t number, uint32_t t)
{
    const table_settings *table = &self->config->tables[t];
    const stored_table *stored = &self->stored->tables[number];
    if (table->shape.dim != stored->shape.dim)
        return FAIL(STATUS_INCOMPATIBLE,
                    "table \"%s\" has dim %u in the checkpoint, but %u in the config", table->name,
                    stored->shape.dim, table->shape.dim);
    self->sources[t] = number;
    self->targets[number] = t;
    return STATUS_OK;
}

static status match_tables(conversion *self, const table_catalog *catalog, pair_list renamed)
{
    uint32_t number, t;
    for (size_t i = 0; i < renamed.count; i++) {
        TRY(conversion_find_source(self->stored, renamed.pairs[i].name, &number));
        TRY(catalog_find_table(catalog, renamed.pairs[i].value, &t));
        if (self->sources[t] != NO_TABLE)
            return FAIL(STATUS_INVALID_ARGUMENT, "two tables are renamed to \"%s\"",
                        renamed.pairs[i].value);
        TRY(pair_up(self, number, t));
    }
    for (number = 0; number < self->stored->table_count; number++) {
        const char *name = self->stored->tables[number].name;
        if (self->targets[number] != NO_TABLE || catalog_find_table(catalog, name, &t) != STATUS_OK)
            continue;
        if (self->sources[t] == NO_TABLE)
            TRY(pair_up(self, number, t));
        else if (strcmp(self->stored->tables[self->sources[t]].name, name) == 0)
            return FAIL(STATUS_CORRUPT, "the checkpoint lists table \"%s\" twice", name);
    }
    return STATUS_OK;
}

static status alloc_numbers(uint32_t **numbers, uint32_t count)
{
    TRY(ALLOC(*numbers, count));
    for (uint32_t i = 0; i < count; i++) (*numbers)[i] = NO_TABLE;
    return STATUS_OK;
}

status conversion_plan(conversion *self, const manifest *stored, const table_catalog *catalog,
                       pair_list renamed)
{
    const settings *config = &catalog->config;
    *self = (conversion){stored, config, .is_verbatim = true};
    TRY(pairs_check(renamed, "rename"));
    TRY(alloc_numbers(&self->sources, config->table_count));
    TRY(alloc_numbers(&self->targets, stored->table_count));
    TRY(alloc_numbers(&self->numbers, config->table_count));
    TRY(alloc_zeroed(&self->converted, 1, MAX_RECORD_BYTES));
    TRY(match_tables(self, catalog, renamed));
    uint32_t next = 0;
    for (uint32_t number = 0; number < stored->table_count; number++) {
        uint32_t t = self->targets[number];
        if (t != NO_TABLE) self->numbers[t] = next++;
        self->is_verbatim &= t != NO_TABLE && conversion_keeps_state(self, t) &&
                             config->tables[t].shape.type == stored->tables[number].shape.type;
    }
    for (uint32_t t = 0; t < config->table_count; t++)
        if (self->sources[t] == NO_TABLE) self->numbers[t] = next++;
    return STATUS_OK;
}

void conversion_free(conversion *self)
{
    free(self->sources);
    free(self->targets);
    free(self->numbers);
    free(self->converted);
}

void conversion_leave_out(conversion *self, uint32_t table)
{
    if (self->sources[table] != NO_TABLE) self->targets[self->sources[table]] = NO_TABLE;
    self->sources[table] = NO_TABLE;
    self->is_verbatim = false;
}

bool conversion_keeps_state(const conversion *self, uint32_t table)
{
    if (self->sources[table] == NO_TABLE) return false;
    const table_settings *wanted = &self->config->tables[table];
    const stored_table *stored = &self->stored->tables[self->sources[table]];
    return wanted->optimizer.type == stored->optimizer &&
           wanted->shape.state_floats == stored->shape.state_floats;
}

void conversion_adopt_rates(const conversion *self, settings *config)
{
    for (uint32_t t = 0; t < config->table_count; t++)
        if (!config->tables[t].names_lr && conversion_keeps_state(self, t))
            config->tables[t].optimizer.lr = self->stored->tables[self->sources[t]].configured_lr;
}

static bool takes_means(const settings *config, const char *table)
{
    for (uint32_t f = 0; f < config->feature_count; f++)
        if (config->features[f].pool == POOLING_MEAN &&
            strcmp(config->tables[config->features[f].table].name, table) == 0)
            return true;
    return false;
}

static status check_named_means(const conversion *self, const settings *trained)
{
    const settings *config = self->config;
    uint32_t checked = NO_TABLE;
    for (uint32_t f = 0; f < config->feature_count; f++) {
        uint32_t t = config->features[f].table;
        if (config->features[f].names_pooling || t == checked || self->sources[t] == NO_TABLE)
            continue;
        checked = t;
        if (takes_means(trained, self->stored->tables[self->sources[t]].name) &&
            !takes_means(config, config->tables[t].name))
            return FAIL(STATUS_INCOMPATIBLE,
                        "table \"%s\" has `pooling: mean` in the checkpoint, but would sum here, "
                        "as the config names no pooling for \"%s\". Name `mean`, or `sum` to "
                        "change it",
                        config->tables[t].name, config->features[f].name);
    }
    return STATUS_OK;
}

status conversion_check_pooling(const conversion *self)
{
    if (!self->stored->config) return STATUS_OK;
    settings trained = {0};
    TRY(settings_of_text(self->stored->config, &trained));
    status result = check_named_means(self, &trained);
    settings_free(&trained);
    return result;
}

#define BY_CONVERT ". `ebbkv convert` changes a checkpoint's tables"
#define OF_SERVING_COPY                                                                            \
    ". It is a copy that `convert` made for serving: open it readonly, and train on the "          \
    "checkpoint that it was made from. If that is in this path, remove the copy's folder"

static const char *advice_for_trainer(const conversion *self, uint32_t t)
{
    const manifest *stored = self->stored;
    bool is_for_serving = stored->conversion &&
                          stored->tables[self->sources[t]].optimizer == OPTIMIZER_NONE &&
                          self->config->tables[t].optimizer.type != OPTIMIZER_NONE;
    return is_for_serving ? OF_SERVING_COPY : BY_CONVERT;
}

static status check_unchanged(const conversion *self, uint32_t t, const char *advice)
{
    const table_settings *table = &self->config->tables[t];
    const stored_table *stored = &self->stored->tables[self->sources[t]];
    if (table->shape.type != stored->shape.type)
        return FAIL(STATUS_INCOMPATIBLE,
                    "table \"%s\" has dtype %s in the checkpoint, but %s in the config%s",
                    table->name, dtype_name(stored->shape.type), dtype_name(table->shape.type),
                    advice);
    if (conversion_keeps_state(self, t)) return STATUS_OK;
    return FAIL(STATUS_INCOMPATIBLE,
                "table \"%s\" has optimizer type %s in the checkpoint, but %s in the config%s",
                table->name, optimizer_name((optimizer_type)stored->optimizer),
                optimizer_name(table->optimizer.type), advice);
}

status conversion_check_none(const conversion *self, bool for_reader)
{
    for (uint32_t t = 0; t < self->config->table_count; t++) {
        if (self->sources[t] != NO_TABLE)
            TRY(check_unchanged(self, t,
                                for_reader ? ". Open a new reader" : advice_for_trainer(self, t)));
        else if (for_reader)
            return FAIL(STATUS_INCOMPATIBLE, "the checkpoint has no table \"%s\"",
                        self->config->tables[t].name);
    }
    for (uint32_t number = 0; !for_reader && number < self->stored->table_count; number++)
        if (self->targets[number] == NO_TABLE)
            return FAIL(STATUS_INCOMPATIBLE,
                        "the checkpoint has a table \"%.255s\" that the config lacks, and its rows "
                        "would be lost" BY_CONVERT,
                        self->stored->tables[number].name);
    return STATUS_OK;
}

/* ---- Rows ---- */

static status convert_weights(const streamed_row *row, const row_shape *from,
                              const table_settings *table, char *weights)
{
    /* Narrowing a quantized row again could change it. */
    if (from->type == table->shape.type) {
        memcpy(weights, record_weights(row->record), shape_weight_bytes(from));
        return STATUS_OK;
    }
    float values[ROW_MAX_DIM];
    widen_weights(record_weights(row->record), from, values);
    if (check_storable(table->shape.type, values, from->dim) != STATUS_OK)
        return FAIL(STATUS_INCOMPATIBLE, "id %" PRIu64 " of table \"%s\": %s",
                    id_of_hash(row->hash), table->name, status_message());
    store_weights(weights, &table->shape, values);
    return STATUS_OK;
}

status conversion_apply(void *context, streamed_row *row)
{
    const conversion *self = context;
    const row_shape *from = &self->stored->tables[row->table].shape;
    uint32_t t = self->targets[row->table];
    row->table = t == NO_TABLE ? NO_TABLE : self->numbers[t];
    if (t == NO_TABLE) return STATUS_OK;

    const table_settings *table = &self->config->tables[t];
    bool keeps_state = conversion_keeps_state(self, t);
    const char *weights = record_weights(row->record);
    row_record *made = self->converted;
    *made = (row_record){row->record->flags & RECORD_HAS_VECTOR, row->record->usage,
                         keeps_state ? row->record->rowwise : 0};
    moment *last = &made->usage.last;
    last->step = (uint32_t)CLAMP(last->step + self->step_shift, 0, (int64_t)UINT32_MAX - 1);
    last->second += self->second_shift;
    if (weights) {
        char *state = (char *)(made + 1) + shape_weight_bytes(&table->shape);
        TRY(convert_weights(row, from, table, (char *)(made + 1)));
        if (keeps_state)
            memcpy(state, weights + shape_weight_bytes(from), shape_state_bytes(from));
        else
            memset(state, 0, shape_state_bytes(&table->shape));
    }
    row->record = made;
    return STATUS_OK;
}

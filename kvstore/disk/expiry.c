#include "kvstore/disk/expiry.h"

#include <stdlib.h>

status rules_init(expiry_rules *self, uint32_t table_count)
{
    *self = (expiry_rules){.table_count = table_count};
    return ALLOC(self->current, table_count);
}

/* Gives `self` the retired rules of `from`, which may be itself, and room for more. */
static status copy_retired(expiry_rules *self, const expiry_rules *from, size_t more)
{
    retired_rule *list;
    TRY(ALLOC(list, from->retired_count + more));
    for (uint32_t i = 0; i < from->retired_count; i++) list[i] = from->retired[i];
    free(self->retired);
    self->retired = list;
    self->retired_count = from->retired_count;
    return STATUS_OK;
}

status rules_copy(const expiry_rules *self, expiry_rules *copy)
{
    TRY(rules_init(copy, self->table_count));
    memcpy(copy->current, self->current, self->table_count * sizeof *self->current);
    return copy_retired(copy, self, 0);
}

status rules_retire(expiry_rules *self, uint64_t end_address)
{
    TRY(copy_retired(self, self, self->table_count));
    for (uint32_t t = 0; t < self->table_count; t++) {
        if (expiry_is_set(&self->current[t].limits))
            self->retired[self->retired_count++] = (retired_rule){self->current[t], t, end_address};
        self->current[t] = (expiry_rule){0};
    }
    return STATUS_OK;
}

void rules_free(expiry_rules *self)
{
    free(self->current);
    free(self->retired);
    *self = (expiry_rules){0};
}

static bool expires_all_of(const expiry_rule *rule, const expiry_rule *older)
{
    return rule->limits.ttl == older->limits.ttl &&
           rule->limits.min_count == older->limits.min_count &&
           rule->limits.min_l2 == older->limits.min_l2 && rule->decay.unit == older->decay.unit &&
           rule->decay.half_life == older->decay.half_life && rule->at.step >= older->at.step &&
           rule->at.second >= older->at.second;
}

void rules_set(expiry_rules *self, uint32_t table, const expiry_rule *rule)
{
    ASSERT(!expiry_is_set(&self->current[table].limits) ||
           expires_all_of(rule, &self->current[table]));
    self->current[table] = *rule;
    for (uint32_t i = self->retired_count; i-- > 0;)
        if (self->retired[i].table == table && expires_all_of(rule, &self->retired[i].rule))
            self->retired[i] = self->retired[--self->retired_count];
}

void rules_prune(expiry_rules *self, uint64_t first_address)
{
    for (uint32_t i = self->retired_count; i-- > 0;)
        if (self->retired[i].end_address <= first_address)
            self->retired[i] = self->retired[--self->retired_count];
}

bool rules_apply(const expiry_rules *self, uint32_t table, uint64_t address)
{
    bool any = expiry_is_set(&self->current[table].limits);
    for (uint32_t i = 0; i < self->retired_count && !any; i++)
        any = self->retired[i].table == table && address < self->retired[i].end_address;
    return any;
}

bool rules_expire_row(const expiry_rules *self, uint32_t table, const row_shape *shape,
                      uint64_t address, const row_usage *usage, const void *weights)
{
    bool expired = row_has_expired(&self->current[table], shape, usage, weights);
    for (uint32_t i = 0; i < self->retired_count && !expired; i++)
        expired = self->retired[i].table == table && address < self->retired[i].end_address &&
                  row_has_expired(&self->retired[i].rule, shape, usage, weights);
    return expired;
}

bool rules_expire(const expiry_rules *self, uint32_t table, const row_shape *shape,
                  uint64_t address, const row_record *record)
{
    return rules_expire_row(self, table, shape, address, &record->usage, record_weights(record));
}

void code_rule(codec *io, expiry_rule *rule)
{
    code_amount(io, &rule->limits.ttl);
    code_amount(io, &rule->limits.min_count);
    code_amount(io, &rule->limits.min_l2);
    code_amount(io, &rule->decay.half_life);
    rule->decay.unit = (time_unit)code_choice(io, rule->decay.unit, UNIT_SECONDS);
    CODE(io, rule->at.step);
    CODE(io, rule->at.second);
}

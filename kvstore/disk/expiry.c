#include "kvstore/disk/expiry.h"

#include "kvstore/base/sort.h"

#include <stdlib.h>

static bool expires_all_of(const expiry_rule *rule, const expiry_rule *older)
{
    return rule->limits.ttl == older->limits.ttl &&
           rule->limits.min_count == older->limits.min_count &&
           rule->limits.min_l2 == older->limits.min_l2 && rule->decay.unit == older->decay.unit &&
           rule->decay.half_life == older->decay.half_life && rule->at.step >= older->at.step &&
           rule->at.second >= older->at.second;
}

/* `order` has the places in `listed`, by table. */
static void fill(rule_set *self, uint32_t table_count, const stored_rule *listed,
                 const sort_item *order, uint32_t count, const expiry_rule *by_table,
                 uint64_t end_address)
{
    for (uint32_t t = 0, next = 0; t < table_count; t++) {
        const expiry_rule *added =
            by_table && expiry_is_set(&by_table[t].limits) ? &by_table[t] : NULL;
        for (; next < count && order[next].key == t; next++) {
            const stored_rule *older = &listed[order[next].value];
            if (!added || !expires_all_of(added, &older->rule)) self->rules[self->count++] = *older;
        }
        if (added) self->rules[self->count++] = (stored_rule){*added, t, end_address};
        self->first[t + 1] = self->count;
    }
}

status rules_create(uint32_t table_count, const stored_rule *listed, uint32_t count,
                    const expiry_rule *by_table, uint64_t end_address, rule_set **created)
{
    rule_set *self;
    sort_item *order = NULL;
    TRY(ALLOC(self, 1));
    self->references = 1;
    status result = ALLOC(self->rules, (size_t)count + table_count);
    if (result == STATUS_OK) result = ALLOC(self->first, table_count + 1);
    if (result == STATUS_OK) result = ALLOC(order, 2 * (size_t)count);
    if (result == STATUS_OK) {
        for (uint32_t i = 0; i < count; i++) order[i] = (sort_item){listed[i].table, i};
        sort_items(order, count);
        fill(self, table_count, listed, order, count, by_table, end_address);
    }
    free(order);
    *created = self->count ? rules_retain(self) : NULL;
    rules_release(self);
    return result;
}

rule_set *rules_retain(rule_set *self)
{
    if (self) self->references++;
    return self;
}

void rules_release(rule_set *self)
{
    if (!self || --self->references) return;
    free(self->rules);
    free(self->first);
    free(self);
}

bool rules_apply(const rule_set *self, uint32_t table, uint64_t address)
{
    for (uint32_t i = self ? self->first[table] : 0; self && i < self->first[table + 1]; i++)
        if (address < self->rules[i].end_address) return true;
    return false;
}

bool rules_cover(const rule_set *self, const rule_set *other, uint32_t table, uint64_t first,
                 uint64_t end)
{
    for (uint32_t i = other ? other->first[table] : 0; other && i < other->first[table + 1]; i++) {
        const stored_rule *theirs = &other->rules[i];
        bool is_covered = theirs->end_address <= first;
        for (uint32_t j = self ? self->first[table] : 0; self && j < self->first[table + 1]; j++)
            is_covered |= self->rules[j].end_address >= MIN(theirs->end_address, end) &&
                          expires_all_of(&self->rules[j].rule, &theirs->rule);
        if (!is_covered) return false;
    }
    return true;
}

bool rules_expire_row(const rule_set *self, uint32_t table, const row_shape *shape,
                      uint64_t address, const row_usage *usage, const void *weights)
{
    for (uint32_t i = self ? self->first[table] : 0; self && i < self->first[table + 1]; i++)
        if (address < self->rules[i].end_address &&
            row_has_expired(&self->rules[i].rule, shape, usage, weights))
            return true;
    return false;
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

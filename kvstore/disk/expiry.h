/* The rules that decide which rows on disk have expired. Those rows are never swept: the rules are
 * applied when a row is read, and by the collector.
 *
 * A round's rule holds for the addresses that existed when the round ended. It replaces each older
 * rule that expires nothing more, so under one policy a table has one rule. */
#pragma once

#include "kvstore/base/codec.h"
#include "kvstore/row/record.h"

#include <stdatomic.h>

typedef struct stored_rule {
    expiry_rule rule;
    uint32_t table;
    uint64_t end_address; /* the first for which it does not hold */
} stored_rule;

/* It never changes, and is counted. NULL is a set with no rules. */
typedef struct rule_set {
    atomic_uint references;
    uint32_t count;
    stored_rule *rules; /* by table */
    uint32_t *first;    /* each table's place in `rules`, and then the count */
} rule_set;

/* Makes the set of the rules that are `listed`, and of those in `by_table` that are set. The latter
 * may be NULL, and hold up to `end_address`. */
status rules_create(uint32_t table_count, const stored_rule *listed, uint32_t count,
                    const expiry_rule *by_table, uint64_t end_address, rule_set **created);
rule_set *rules_retain(rule_set *self);
void rules_release(rule_set *self);

/* Whether any rule holds for that table's rows at that address. */
bool rules_apply(const rule_set *self, uint32_t table, uint64_t address);

/* Whether `self` expires every row that `other` does, of that table's from address `first` to below
 * `end`. False if there is a doubt. */
bool rules_cover(const rule_set *self, const rule_set *other, uint32_t table, uint64_t first,
                 uint64_t end);

/* `weights` may be NULL. */
bool rules_expire_row(const rule_set *self, uint32_t table, const row_shape *shape,
                      uint64_t address, const row_usage *usage, const void *weights);

static inline bool rules_expire(const rule_set *self, uint32_t table, const row_shape *shape,
                                uint64_t address, const row_record *record)
{
    return self &&
           rules_expire_row(self, table, shape, address, &record->usage, record_weights(record));
}

void code_rule(codec *io, expiry_rule *rule);

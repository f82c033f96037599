/* The rules that decide which rows on disk have expired. Those rows are never swept: the rules are
 * applied when a row is read, and by the collector.
 *
 * Under one policy each round's rule expires all that the last did, so a table has one current
 * rule. When the policy may change, that rule is retired: it goes on holding for the addresses that
 * existed then, until none of them is left. */
#pragma once

#include "kvstore/base/codec.h"
#include "kvstore/row/record.h"

typedef struct retired_rule {
    expiry_rule rule;
    uint32_t table;
    uint64_t end_address; /* the first for which it does not hold */
} retired_rule;

typedef struct expiry_rules {
    expiry_rule *current; /* by table */
    retired_rule *retired;
    uint32_t table_count, retired_count;
} expiry_rules;

/* After a failure of any of these, the rules can still be freed. */
status rules_init(expiry_rules *self, uint32_t table_count);
status rules_copy(const expiry_rules *self, expiry_rules *copy);
status rules_retire(expiry_rules *self, uint64_t end_address);
void rules_free(expiry_rules *self);

void rules_set(expiry_rules *self, uint32_t table, const expiry_rule *rule);

/* Drops the retired rules that hold for no address from `first_address` on. */
void rules_prune(expiry_rules *self, uint64_t first_address);

/* Whether any rule holds for that table's rows at that address. */
bool rules_apply(const expiry_rules *self, uint32_t table, uint64_t address);
bool rules_expire(const expiry_rules *self, uint32_t table, const row_shape *shape,
                  uint64_t address, const row_record *record);

/* As rules_expire, for a row that is not in a record. `weights` may be NULL. */
bool rules_expire_row(const expiry_rules *self, uint32_t table, const row_shape *shape,
                      uint64_t address, const row_usage *usage, const void *weights);

void code_rule(codec *io, expiry_rule *rule);

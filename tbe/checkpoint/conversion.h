/* How a checkpoint's tables, and their rows, become those of a config. Opening, restoring and
 * `convert` all go by it. */
#pragma once

#include "kvstore/checkpoint/manifest.h"
#include "kvstore/disk/visitor.h"
#include "tbe/store/catalog.h"

typedef struct pair_list {
    const ebb_pair *pairs;
    size_t count;
} pair_list;

/* Refuses a list with a NULL in it, or with one name twice. `what` is for messages. */
status pairs_check(pair_list list, const char *what);

/* NULL if the list lacks that name. */
const char *pairs_find(pair_list list, const char *name);

/* Refuses a name that is not one of the checkpoint's tables. */
status conversion_find_source(const manifest *stored, const char *name, uint32_t *number);

typedef struct conversion {
    const manifest *stored;
    const settings *config;
    uint32_t *sources; /* by the config's table: its number in the checkpoint, or NO_TABLE */
    uint32_t *targets; /* the reverse */
    uint32_t *numbers; /* by the config's table: its number from now on */
    bool is_verbatim;  /* the checkpoint's files serve as they are */

    /* The caller may set these. They are added to each row's last use. */
    int64_t step_shift;
    uint32_t second_shift;

    row_record *converted;
} conversion;

/* Matches tables by name, and refuses a change of dim. `renamed` has new names by old ones, and a
 * table that gets a name takes the place of the one that had it. Free `self` even after a failure.
 */
status conversion_plan(conversion *self, const manifest *stored, const table_catalog *catalog,
                       pair_list renamed);
void conversion_free(conversion *self);

/* Has the config's table take no rows. */
void conversion_leave_out(conversion *self, uint32_t table);

/* Whether the config's table has a source whose optimizer state it can go on with. */
bool conversion_keeps_state(const conversion *self, uint32_t table);

/* Gives each table that names no `lr` the one of the checkpoint's config, so that the next
 * checkpoint records no change. `config` is the plan's own. */
void conversion_adopt_rates(const conversion *self, settings *config);

/* Refuses to sum, by default alone, rows that were trained for a mean. */
status conversion_check_pooling(const conversion *self);

/* For opening, which converts nothing. A trainer may add tables, and a reader may leave some out.
 */
status conversion_check_none(const conversion *self, bool for_reader);

/* A row_converter. */
status conversion_apply(void *context, streamed_row *row);

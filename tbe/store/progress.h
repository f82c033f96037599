/* How far training has come: all that a checkpoint keeps beside the rows. */
#pragma once

#include "tbe/store/catalog.h"

typedef struct training_progress {
    moment now; /* the step under way, and the store's clock */
    bool clock_started;
    double clock_origin;
    uint64_t updates;       /* backward calls so far */
    double purged_at;       /* when rows were last purged, so that `convert` purges too; or 0 */
    double *learning_rates; /* by table */
    /* By table: its count of steps for Adam's bias correction, less the store's. */
    int64_t *step_offsets;
    struct clock_guard *guard; /* while a time is pending, or else NULL: see clock.h */
} training_progress;

#define MAX_TABLE_STEPS (UINT32_MAX - 2) /* the most that a manifest holds */

/* The steps that a table has ended, for Adam's bias correction. */
uint64_t progress_table_steps(const training_progress *progress, uint32_t table);
void progress_set_table_steps(training_progress *progress, uint32_t table, uint64_t steps);

/* The constants of the update that is about to be applied to a table. */
update_rule progress_update_rule(const training_progress *progress, const table_catalog *catalog,
                                 uint32_t table);

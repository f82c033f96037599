/* Looks at a trainer's disk between steps, and warns of what an operator should know. */
#pragma once

#include "eviction/explain.h"
#include "kvstore/checkpoint/database.h"

/* Counts of ids, over all tables. */
typedef struct id_traffic {
    uint64_t ids, from_disk, spilled;
} id_traffic;

/* Zero it, and set the first three. */
typedef struct disk_watch {
    explainer *log; /* with the monitor and the rank */
    const live_database *database;
    const amount *limit;

    /* Where the last look left off. */
    double time, waited;
    id_traffic traffic;
    uint64_t file_bytes;

    /* The files' growth and the time, with the past fading from both. */
    double grown_bytes, grown_seconds;

    uint64_t slow_spells, collector_failures, filling_spells, forgotten_when_warned;
    bool has_seen_scratch;
} disk_watch;

/* Call it once the store has its rows. */
void disk_watch_start(disk_watch *self);
void disk_watch_step(disk_watch *self);

/* Warns once if the scratch folder is in memory. */
void disk_watch_scratch(disk_watch *self);

/* Bytes a second, over about the last ten minutes. */
double disk_watch_growth(const disk_watch *self);

/* Until the files have used up `room` at that rate. -1 if they do not grow, or if `disk.limit`
 * stops them first. */
double seconds_until_full(double growth, uint64_t file_bytes, uint64_t room, uint64_t limit);

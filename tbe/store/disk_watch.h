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
    uint64_t live_bytes;

    /* Sums from which the past fades. Rounds come and go, so one look's spills say little. */
    double grown_bytes, grown_seconds, recent_reads, recent_spills;

    uint64_t slow_spells, collector_failures, forgotten_when_warned;
    double seconds_left_when_warned; /* 0: it has not warned */
    bool has_seen_scratch;
} disk_watch;

/* Call it once the store has its rows. */
void disk_watch_start(disk_watch *self);
void disk_watch_step(disk_watch *self);

/* Warns once if the scratch folder is in memory. */
void disk_watch_scratch(disk_watch *self);

/* Of the files, in bytes a second over about the last ten minutes. It goes by the live rows, since
 * dead ones only pile up until they are collected. */
double disk_watch_growth(const disk_watch *self, const disk_usage *disk);

/* Until the files have used up `room` at that rate. -1 if they do not grow, or if `disk.limit`
 * stops them first. */
double seconds_until_full(double growth, uint64_t file_bytes, uint64_t room, uint64_t limit);

/* The sweep schedule: whether a round can sweep its tables one after another, and which period of
 * the round each table then gets.
 *
 * Rows that spill that way come in the disk's key order through the whole round, so its files do
 * not overlap: compaction rewrites far fewer rows, and a read asks one file a round. */
#ifndef EVICTION_SCHEDULE_H
#define EVICTION_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

/* Counted in removals. Sweeping past a row costs a fraction of one. */
static inline double sweep_work(double removals, double rows)
{
    return removals + rows / 12;
}

typedef struct sweep_period {
    double bytes, work;   /* what the table must free, and what its sweep costs */
    double start, length; /* as shares of the round */
} sweep_period;

/* Sets each start and length. Returns false, and sets none, if a sequence would make the steps
 * uneven in their work or in the bytes that they free. */
bool schedule_tables(sweep_period *periods, uint32_t count);

/* The last position of a table's sweep that is due when `progress` of the round has passed. */
uint64_t period_position(const sweep_period *period, double progress);

#endif

/* How a rank's memory is shared out, and the constants of the loop that keeps it so.
 *
 * The total is the smallest limit on the process. A rank's share is its part of the total, and the
 * budget is the most that its store can come to hold: the share, or MEM_UTIL's `above`. A constant
 * named X_DIVISOR gives X that fraction of its whole. docs/eviction.md has the rules. */
#pragma once

#include "kvstore/base/arith.h"

#include <stddef.h>

/* ---- Shares of the budget. Rows get what these leave ---- */

enum {
    /* Each of two, so that rows go on leaving while one is written. */
    WRITE_BUFFER_DIVISOR = 40,
    /* Rows that are read ahead: a batch's misses, in a store whose batches fit. */
    PREFETCH_DIVISOR = 32,
    /* All that finds a row on disk. With less, more ids would cost a second read. */
    DISK_INDEX_DIVISOR = 4,
    /* The index's filters take up to this, and its locator what they leave, but at least this. */
    FILTER_DIVISOR = 5,
    LEAST_LOCATOR_DIVISOR = 32,
    /* A reader has filters alone, and more use for rows. */
    READER_FILTER_DIVISOR = 16,
    /* RocksDB's cache, only for the files that are read through its API. */
    API_CACHE_DIVISOR = 32,
    /* Each of two filters of erased ids. One that overflows only makes a purge rewrite more. */
    ERASED_DIVISOR = 512,
    /* For sorting the keys of rows that are indexed from their files. */
    INDEXING_DIVISOR = 128,
    /* A reader's rows on their way into its cache: one piece's worth. */
    FILL_DIVISOR = 64,
    /* The new versions of a reader's cached rows may always take this much in a refresh. */
    REFRESH_DIVISOR = 32,
    /* Of `disk.limit`, which forgets a file at a time: the largest file. */
    FILE_OF_LIMIT_DIVISOR = 16,
    /* One piece of a call that works in pieces. Larger pieces find more repeated ids. */
    PIECE_DIVISOR = 64,
    /* A routed prefetch sends as many ids as fit this many pieces, which fills the buffer above. */
    PREFETCH_PIECES = 3,
};

/* Under these bounds a buffer holds too few rows, and over them it gains no speed. */
#define LEAST_BUFFER_BYTES (64 * KIB)
#define MOST_WRITE_BUFFER_BYTES (32 * MIB)
#define MOST_PREFETCH_BYTES (128 * MIB)
#define MOST_API_CACHE_BYTES GIB
#define MOST_FILL_BYTES (16 * MIB)
/* This tells 10,000 ids well. With more, nearly every file has one, and is rewritten anyway. */
#define MOST_ERASED_BYTES (256 * KIB)

/* A smaller piece would spend its time on what is done once for each piece. */
#define LEAST_PIECE_BYTES (256 * KIB)

/* What the tier's index keeps in memory for a row that has just been spilled. */
enum { LOCATOR_BYTES_PER_ROW = 15 };

/* What a table takes beside its slabs: its config, and its places in the rounds and the tier. */
enum { BYTES_PER_TABLE = 4096 };

/* What a call keeps for an id, beside its row: its hash, its places, and its lists of misses. */
enum { CALL_BYTES_PER_ID = 96 };

/* What routing adds to that, in the messages that ask for it. */
enum { ROUTED_BYTES_PER_ID = 32 };

/* The same for a table: its part of a batch, and the least sizes of that part's buffers. */
enum { CALL_BYTES_PER_TABLE = 1536 };

/* ---- What must stay free, of the total ---- */

enum {
    /* FREE_MEM's default `below` holds the floor, and the buffers that fill without asking. */
    DEFAULT_BELOW_PERCENT = 10,
    /* The floor covers the error of a reading, and the piece of a call that cannot spill. */
    FLOOR_DIVISOR = 50,
    /* An emergency frees up to this many floors, so that the next one is some steps away. */
    EMERGENCY_FLOORS = 4,
    /* Of a rank's share: the trainer's peak, until the store has seen one. With none, simulated
     * jobs use 1.19 of their limit in the first step after a load. */
    UNSEEN_PEAK_DIVISOR = 4,
    /* These bound SPILL_BYTES, DISK_START_BYTES and THREADS_ADDRESS_SPACE under a small limit. */
    SPILL_DIVISOR = 16,
    DISK_START_DIVISOR = 6,
    THREADS_DIVISOR = 3,
};

/* A spill fills a buffer and starts a file before it frees the end of a slab. */
#define SPILL_BYTES ((int64_t)(4 * MIB))

/* The first spill also brings in RocksDB's code, and starts the tier's threads. */
#define DISK_START_BYTES ((int64_t)(8 * MIB))

/* Code that first runs after open, which is mostly RocksDB's. */
#define LATER_CODE_BYTES ((int64_t)(16 * MIB))

/* An RLIMIT counts the stacks and the allocator's arenas of the disk tier's threads. */
#define THREADS_ADDRESS_SPACE ((int64_t)(400 * MIB))

/* RocksDB 11 maps 13 MiB for a moment to start a file, and aborts if it cannot. The writer and the
 * collector may do so at once. */
#define NEW_FILES_ADDRESS_SPACE ((int64_t)(26 * MIB))

/* Calls may take this much between two readings, each of which costs some 20 microseconds. */
#define UNREAD_BYTES ((int64_t)MIB)

#define PER_MILLE(divisor) ((1000 + (divisor)-1) / (divisor))

_Static_assert(PER_MILLE(PIECE_DIVISOR) < PER_MILLE(FLOOR_DIVISOR), "a piece fits in the floor");
_Static_assert(PER_MILLE(FLOOR_DIVISOR) + 2 * PER_MILLE(WRITE_BUFFER_DIVISOR) <=
                   10 * DEFAULT_BELOW_PERCENT,
               "a round fills the write buffers without an emergency");
_Static_assert(EMERGENCY_FLOORS *PER_MILLE(FLOOR_DIVISOR) < 10 * DEFAULT_BELOW_PERCENT,
               "after an emergency FREE_MEM still fires, and so all ranks top up together");
_Static_assert(PER_MILLE(FILTER_DIVISOR) + PER_MILLE(LEAST_LOCATOR_DIVISOR) <=
                   PER_MILLE(DISK_INDEX_DIVISOR),
               "the filters leave the locator its least share");
_Static_assert(2 * PER_MILLE(WRITE_BUFFER_DIVISOR) + PER_MILLE(PREFETCH_DIVISOR) +
                       PER_MILLE(DISK_INDEX_DIVISOR) + PER_MILLE(API_CACHE_DIVISOR) +
                       2 * PER_MILLE(ERASED_DIVISOR) + PER_MILLE(INDEXING_DIVISOR) +
                       PER_MILLE(PIECE_DIVISOR) + 10 * DEFAULT_BELOW_PERCENT <=
                   500,
               "a trainer with every buffer full has half of its budget for rows and the model");
_Static_assert(PER_MILLE(PREFETCH_DIVISOR) + PER_MILLE(READER_FILTER_DIVISOR) +
                       PER_MILLE(API_CACHE_DIVISOR) + PER_MILLE(FILL_DIVISOR) +
                       PER_MILLE(REFRESH_DIVISOR) + PER_MILLE(PIECE_DIVISOR) +
                       10 * DEFAULT_BELOW_PERCENT <=
                   300,
               "a reader has seven tenths");

/* ---- The control loop ---- */

enum {
    /* In simulated jobs this holds the limit as well as checks that follow the growth do. */
    DEFAULT_CHECK_INTERVAL = 10,
    /* A sweep of every table is rare enough at this period to cost nothing. */
    DEFAULT_ITERATION_STEPS = 10000,
    /* Growth is the higher of two means. The short one follows the start of a burst. */
    SHORT_GROWTH_STEPS = 2,
    LONG_GROWTH_STEPS = 8,
    /* Of a rank's share: the largest forecast, or a long interval would empty the store. */
    FORECAST_DIVISOR = 2,
    /* A peak is remembered for one or two such periods, which spans a periodic evaluation. */
    PEAK_PERIOD_STEPS = 1000,
    /* Samples miss the top of a peak, so this part of its height is added to them. */
    SAMPLED_PEAK_DIVISOR = 16,
    /* An allocator that starts to keep what the trainer frees does so within this many steps. */
    PEAK_KEPT_STEPS = 2,
    /* Of a trigger's target: a miss that is only the sample's error, and no cause to spill. */
    TOLERANCE_DIVISOR = 50,
    /* A `drop` table may lose this many times its present growth, which is noisy. */
    DROP_GROWTH_FACTOR = 2,
    /* Of the rows in memory: FREE_MEM may have to take the hottest too, but only spills those. */
    MOST_DROPPED_PERCENT = 75,
    /* A second sweep makes up for the buffers that the first filled. A third ignores `min_rows`. */
    EMERGENCY_SWEEPS = 3,
};

/* ---- A round ---- */

enum {
    /* A step removes a row for every so many ids of its batch, which slows it by about a tenth. */
    IDS_PER_REMOVAL = 40,
    /* Fewer removals would not be worth the pass over the tables. */
    LEAST_REMOVALS_PER_STEP = 512,
    /* A round of up to this many takes about a millisecond, and so is not spread. */
    UNSPREAD_REMOVALS = 4096,
    /* Sweeping past this many rows costs as much as removing one. */
    ROWS_SWEPT_PER_REMOVAL = 12,
    /* A round frees this much faster than the store grows, so that free memory rises. */
    OUTPACE_PERCENT = 200,
    /* A cut-off from this many rows misses by 0.4% of its group. */
    CUTOFF_SAMPLE_ROWS = 16384,
    /* A deep cut draws up to this many times more, as its target is small beside that error. */
    DEEP_SAMPLE_FACTOR = 4,
    /* An emergency has no room for more, and no need of them. */
    EMERGENCY_SAMPLE_ROWS = 2048,
    /* What a drawn row takes, in the scan and in the sort, with their buffers' slack. */
    SAMPLE_BYTES_PER_ROW = 192,
    /* Slabs are this much larger than their rows, on average, and that part is freed with them. */
    SLAB_SLACK_DIVISOR = 100,
    /* A sweep stops this far past its goal, which bounds the harm of a sample that misleads. */
    MOST_OF_GOAL_PERCENT = 125,
    /* What is done once for a table adds up, so only this many start or end in one step. */
    TABLES_PER_TURN = 16,
    /* Of a round's steps: those over which the turns are spread. */
    TURNS_DIVISOR = 4,
    /* Of the rows in memory: a round that frees more also waits for its buffers to be freed. */
    DEEP_ROUND_DIVISOR = 3,
};

/* ---- `order: auto`. The values are the best on Zipf, drifting ids, sessions and two logs ---- */

enum {
    /* Of a table's rows in memory: those on probation. */
    PROBATION_DIVISOR = 32,
    /* Of the time for which rows stay unused: a row that is back within this needs no probation. */
    SOON_DIVISOR = 5,
    /* Of the rows in memory: with less room than this below a trigger's target, memory is full. */
    FULL_DIVISOR = 8,
    /* A pair of miniatures, 24 KiB, tells the two orders apart to about 1%. A smaller table has
       none. */
    MINIATURE_SETS = 64,
    MINIATURE_WAYS = 16,
    MINIATURE_ROWS = MINIATURE_SETS * MINIATURE_WAYS,
    /* The miniatures' reads are halved past this, so that the choice follows a change of traffic.
     */
    REMEMBERED_READS = 8 * MINIATURE_ROWS,
    /* Probation must save this part of the reads, and this many more. */
    WINNING_DIVISOR = 50,
    CHANCE_READS = 8,
};

/* ---- The shares in bytes ---- */

static inline size_t piece_share(size_t budget)
{
    return MAX(budget / PIECE_DIVISOR, LEAST_PIECE_BYTES);
}

static inline size_t prefetch_share(size_t budget)
{
    return CLAMP(budget / PREFETCH_DIVISOR, LEAST_BUFFER_BYTES, MOST_PREFETCH_BYTES);
}

static inline size_t index_share(size_t budget)
{
    return budget / DISK_INDEX_DIVISOR;
}

static inline size_t filter_share(size_t budget)
{
    return budget / FILTER_DIVISOR;
}

static inline size_t locator_least_share(size_t budget)
{
    return budget / LEAST_LOCATOR_DIVISOR;
}

static inline size_t reader_filter_share(size_t budget)
{
    return budget / READER_FILTER_DIVISOR;
}

static inline size_t indexing_share(size_t budget)
{
    return budget / INDEXING_DIVISOR;
}

static inline size_t api_cache_share(size_t budget)
{
    return CLAMP(budget / API_CACHE_DIVISOR, LEAST_BUFFER_BYTES, MOST_API_CACHE_BYTES);
}

static inline size_t erased_share(size_t budget)
{
    return CLAMP(budget / ERASED_DIVISOR, LEAST_BUFFER_BYTES / 4, MOST_ERASED_BYTES);
}

static inline size_t fill_share(size_t budget)
{
    return CLAMP(budget / FILL_DIVISOR, LEAST_BUFFER_BYTES, MOST_FILL_BYTES);
}

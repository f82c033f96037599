/* The rows on disk of one shard: runs, and what finds a row in them.
 *
 *     key --> locators --> sorted index --> address --> run --> one read
 *             in memory    newest segment first,
 *                          each behind its filter
 *
 * A key has at most one live address, but see supersede.h. A trainer knows which by its runs'
 * bitmaps. A reader takes the index's newest entry, which a checkpoint has brought up to date. Only
 * kvstore/disk/ includes this. */
#pragma once

#include "kvstore/disk/expiry.h"
#include "kvstore/disk/run.h"
#include "kvstore/disk/segment.h"
#include "kvstore/disk/visitor.h"

#include <pthread.h>
#include <stdatomic.h>

/* The index at one time. It never changes, so whoever has a reference can read it with no lock. */
typedef struct segment_list {
    uint32_t references, count;
    segment *items[]; /* oldest first */
} segment_list;

typedef struct listed_run {
    uint64_t first_address;
    run *rows;
} listed_run;

typedef struct stored_counts {
    uint64_t live, resident;
    uint64_t expired; /* since open, less those that were in memory too */
} stored_counts;

typedef struct run_set {
    /* Fixed. */
    const row_shape *shapes;
    uint32_t table_count;
    _Atomic size_t budget; /* the store's memory, or this shard's part. A policy may change it */
    bool readonly;
    blob_store *blobs;
    atomic_bool closing; /* long jobs give up */

    /* The three locks are taken in this order. `flushing` lets one thread empty the locators, and
     * keeps the collector from filling them meanwhile. `changing` is held to give a key a new
     * address, even across reads. */
    pthread_mutex_t flushing, changing;

    pthread_mutex_t lock; /* guards the rest, and is never held across I/O */
    buffer runs;          /* of listed_run, by address */
    size_t run_count;
    uint64_t next_address;
    uint64_t moves;          /* changes whenever the collector gives rows new addresses */
    locator recent, earlier; /* of this epoch, and of the one before */
    /* Those two on their way into the index. Only the holder of `flushing` changes them. */
    locator frozen_recent, frozen_earlier;
    uint32_t frozen_epoch;
    segment_list *index;
    expiry_rules rules; /* changed only by exclusive calls, which so can read them with no lock */
    stored_counts *tables;
    uint64_t live_rows, live_bytes, run_bytes, run_memory, forgotten_rows;

    /* See cut.h. */
    uint32_t epoch;
    bool cut_is_open;
    expiry_rules cut_rules;
} run_set;

/* It starts empty. Destroy it even after a failure. */
status run_set_create(const char *folder, const row_shape *shapes, uint32_t table_count,
                      size_t budget, const blob_options *options, run_set **created);
void run_set_destroy(run_set *set);

/* ---- Reading. These take the locks that they need ---- */

/* A bit for each hash of a piece that may have a row. It reads no file. */
uint64_t run_set_select(run_set *set, uint32_t table, const uint64_t *hashes, size_t count);

/* Gives each key's newest address, which may be dead, or NO_ADDRESS, or TOMBSTONE. */
status run_set_find(run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                    uint64_t *addresses);

/* For each of a piece's addresses that is NO_ADDRESS: if the row exists, sets the address and reads
 * the row into its place in `rows`. Places are those of rows with vectors. */
status run_set_read(run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                    uint64_t *addresses, char *rows);

/* Sets those of a piece's addresses that are no longer their keys' newest to NO_ADDRESS. */
void run_set_keep_live(run_set *set, uint32_t table, const uint64_t *hashes, uint64_t *addresses,
                       size_t count);

/* Appends, as keys, every hash of the range that may have a row, some more than once. Lowers
 * range->last if there are more than about `limit`. */
status run_set_list(run_set *set, uint32_t table, hash_range *range, size_t limit, buffer *items,
                    size_t *count);

/* Kills the copies at a piece's addresses, whose rows are now dirty in memory. */
void run_set_release(run_set *set, uint32_t table, const uint64_t *hashes,
                     const uint64_t *addresses, size_t count);

/* ---- For the modules that change the set. Call these with `lock` held ---- */

static inline run *run_at(const run_set *set, size_t index)
{
    return ((listed_run *)set->runs.data)[index].rows;
}

static inline bool is_before_cut(const run_set *set, uint32_t epoch)
{
    return set->cut_is_open && epoch != set->epoch;
}

/* Where a write of that epoch puts its address. */
static inline locator *locator_of(run_set *set, uint32_t epoch)
{
    return is_before_cut(set, epoch) ? &set->earlier : &set->recent;
}

/* NULL if no run has that address. */
run *run_of(const run_set *set, uint64_t address);

/* Whether the row is live now, or was at an open cut. */
bool address_is_needed(const run_set *set, uint64_t address);

/* Fills in those of the addresses that are NO_ADDRESS, where a locator has the hash. */
void locators_find(const run_set *set, uint32_t table, const uint64_t *hashes, size_t count,
                   uint64_t *addresses);

/* Whether a live copy has been replaced, and only waits for a flush to die. */
bool address_is_outdated(const run_set *set, uint32_t table, uint64_t hash, uint64_t address);

/* The set takes the run over, unless this fails. */
status run_set_add(run_set *set, run *added);

/* Frees a run that has no live row, and discards its blob. */
void run_set_remove(run_set *set, run *gone);

void row_make_live(run_set *set, run *rows, uint32_t place, bool resident);

/* These two take the epoch of the change. row_kill returns whether the row was live. */
void row_leave_memory(run_set *set, run *rows, uint32_t place, uint32_t epoch);
bool row_kill(run_set *set, run *rows, uint32_t place, uint32_t epoch);

/* Replaces `removed` segments, from the `first` on, by one that may be NULL. After a failure the
 * new one is discarded. */
status index_replace(run_set *set, size_t first, size_t removed, segment *added);
segment_list *index_retain(run_set *set);
void index_release(segment_list *list);

uint64_t index_memory_bytes(const run_set *set);
uint64_t locators_memory_bytes(const run_set *set);

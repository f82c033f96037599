/* Bringing a call's rows into host memory, a whole batch at a time, so that a refused call changes
 * nothing:
 *
 *     resident_locate    each table: finds rows, and reads the disk     may fail
 *     resident_reserve   all tables: holds them, and makes room         may fail
 *     resident_commit    each table: inserts, admits and counts         cannot fail
 *
 * Different tables may be located, or committed, in parallel. */
#ifndef TBE_BATCH_RESIDENT_H
#define TBE_BATCH_RESIDENT_H

#include "kvstore/memory/row_batch.h"

#include <ebbkv.h>

/* `hashes` are distinct, and must outlive the claim's use. */
status resident_locate(ebb_store *store, row_claim *claim, uint32_t table, const uint64_t *hashes,
                       size_t count);

/* The claims lie `stride` bytes apart. On success they are held, until claim_release.
 * `any_may_wait` is for a commit with `admitted`. */
status resident_reserve(ebb_store *store, row_claim *claims, size_t stride, size_t count,
                        bool any_may_wait);

/* By the claim's hashes. Each may be NULL. */
typedef struct row_uses {
    const uint32_t *counts;
    const float *scores;
    const uint8_t *admitted; /* decides in place of `admit_after` */
} row_uses;

/* Afterwards each hash has its slot, or NO_SLOT if it is not admitted. */
void resident_commit(ebb_store *store, row_claim *claim, const row_uses *uses);

/* Adds a located claim to the hit counters. Absent rows count as inserts, or as unknown. */
void resident_count(const row_claim *claim, bool inserting);

/* Writes the fp32 rows of the hashes at `places`, or of the first `count` if that is NULL. Rows
 * that were fetched and not committed are included. `slots` is scratch for `count` entries. */
void resident_gather(const ebb_store *store, const row_claim *claim, const uint32_t *places,
                     size_t count, uint32_t *slots, float *out);

/* Starts reading those of the hashes that are not in memory. They may repeat. Call it between
 * tier_prefetch_begin and tier_prefetch_submit, once for a table. It overwrites `hashes`. */
status resident_prefetch(ebb_store *store, uint32_t table, uint64_t *hashes, size_t count);

/* A whole prefetch of what other ranks have hinted at: tables as keys and hashes as values, with
 * room to sort them. `hashes` is scratch for `total` entries. */
status resident_prefetch_hints(ebb_store *store, sort_item *hints, size_t total, uint64_t *hashes);

#endif

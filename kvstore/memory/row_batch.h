/* A call's distinct rows in one table: where each is, and a hold that keeps them in memory. */
#ifndef KVSTORE_MEMORY_ROW_BATCH_H
#define KVSTORE_MEMORY_ROW_BATCH_H

#include "kvstore/memory/table.h"

#define NO_RECORD UINT32_MAX

/* A hash that has no vector in memory. */
typedef struct claim_miss {
    uint32_t place;  /* among the claim's hashes */
    uint32_t record; /* among the fetched records, or NO_RECORD */
    bool unadmitted; /* in memory, but not admitted */
} claim_miss;

/* Zero it to start. It keeps its buffers from one use to the next. */
typedef struct row_claim {
    row_table *table;
    const uint64_t *hashes;
    size_t count;
    buffer slots;   /* uint32_t for each hash */
    uint64_t moves; /* the admitted set's, when `slots` was right */

    buffer misses;      /* claim_miss, in the order of their places */
    buffer miss_hashes; /* uint64_t */
    buffer miss_slots;  /* uint32_t, spare */
    size_t miss_count;
    size_t unadmitted_count;
    buffer records; /* of the table's full record size */
    size_t record_count;

    bool held;
    struct row_claim *next;
} row_claim;

void claim_free(row_claim *claim);
size_t claim_bytes(const row_claim *claim);

/* Finds distinct hashes in memory. They must outlive the claim's use. Changes nothing, and may run
 * beside other readers, as may claim_fetch. */
status claim_find(row_claim *claim, row_table *table, const uint64_t *hashes, size_t count);

/* Reads the rows that are not in memory from the cold tier, into the claim. */
status claim_fetch(row_claim *claim, cold_tier *cold);

static inline uint32_t *claim_slots(const row_claim *claim)
{
    return claim->slots.data;
}

/* NULL if the miss has no record. */
const row_record *claim_record(const row_claim *claim, const claim_miss *miss);

/* While a claim is held, sweeps pass over its rows. Releasing one that is not held does nothing. */
void claim_hold(row_claim *claim);
void claim_release(row_claim *claim);

/* Sets or clears the pins of every held claim's rows, around a sweep. */
void claims_pin(row_table *table, bool pinned);

/* Brings the slots up to date after rows have moved. A row that has been erased gets NO_SLOT, and
 * an entry that has NO_SLOT keeps it. */
void claim_refresh(row_claim *claim);

#endif

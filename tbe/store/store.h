/* An open store: the parts that a trainer and a reader share, and one of the two. Only tbe/api sees
 * it whole. */
#pragma once

#include "tbe/store/housekeeper.h"
#include "tbe/store/parts.h"
#include "tbe/store/reader.h"
#include "tbe/store/trainer.h"

#include <sys/types.h>

struct ebb_store {
    /* Fixed at open. */
    pid_t process;
    const char *path; /* absolute, or NULL */
    file_path path_memory;
    table_catalog catalog;
    meminfo *memory;
    row_parts parts; /* owns the pool and the shard, and points to the rest */
    struct engine *engine;
    store_trainer *trainer; /* exactly one of these two is set */
    store_reader *reader;
    struct checkpoint_saver *saver; /* a trainer's */
    housekeeper keeper;             /* idle in a reader */

    /* Guards what follows, the shard, the engine, the trainer and the saver. Lookups that are not
     * routed share it. */
    pthread_rwlock_t lock;
    training_progress progress;
    char *attached; /* what ebb_files gives */
    communicator comm;
    collective group;
    memory_monitor monitor;
    headroom room;
    _Atomic uint64_t nanoseconds_in_calls;
};

/* Destroy the store even after a failure of any of these. */
status store_create(bool readonly, ebb_store **created);

/* Creates the empty tables and the threads, once the catalog has its config. */
status store_create_tables(ebb_store *store);

/* Close the saver and the engine first. */
void store_destroy(ebb_store *store);

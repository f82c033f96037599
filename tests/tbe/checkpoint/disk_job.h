/* A table whose rows all go to disk, and what is then in a folder, found without the library. */
#pragma once

#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"

enum { DIM = 64, ROW_BYTES = 16 + 24 + 4 * DIM, CHUNK = 500 };

/* MEM_UTIL never fires, but its small budget makes the files small. `evict` spills every row. */
#define TABLE "threads: 1\ntables: [{name: t, dim: 64}]\n"
#define ALL_SPILL(more)                                                                            \
    "eviction: {triggers: {ID_COUNT: {above: 1, target: 0}, MEM_UTIL: {above: 16MiB}}" more "}\n"
#define CONFIG TABLE ALL_SPILL("")

/* Watches the test's folder, which skips its syncs. */
int disk_setup(void **state);
#define DISK_TEST(test) cmocka_unit_test_setup_teardown(test, disk_setup, folder_teardown)

void spill_rows(ebb_store *store, uint64_t first, size_t count, float value);

typedef struct folder_facts {
    uint64_t table_files, table_bytes;
    uint64_t matches; /* the files that have the needle */
} folder_facts;

/* `needle` may be NULL. */
folder_facts look_in(const char *path, const char *folder, const void *needle, size_t needle_bytes);

/* Finds settings that are valid but cannot do what they seem to, for `ebbkv check` and for open. */
#pragma once

#include "eviction/meminfo.h"
#include "kvstore/base/comm.h"
#include "tbe/config/settings.h"

typedef void (*review_note)(void *context, const char *warning);

/* Logs the warning. Its context points to the rank, a uint32_t. */
void review_log(void *context, const char *warning);

/* What is the same on every rank. */
void review_policy(const settings *resolved, review_note note, void *context);

/* What depends on this rank's memory, in a job of that many ranks. */
void review_memory(const settings *resolved, const memory_reading *reading, uint32_t ranks,
                   review_note note, void *context);

/* Logs both kinds for an open store. A reader has no use for the tables' policies. */
void review_store(const settings *resolved, const memory_reading *reading, communicator *comm,
                  bool trains);

/* The folder need not exist yet. */
void review_scratch(const char *folder, review_note note, void *context);

/* Where a store with no `scratch` and no `path` spills: the temporary folder, unless that is
 * memory.
 */
const char *default_scratch(void);

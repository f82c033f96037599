/* Memory that the ranks of one host can all map. It is a file with no name in any folder: another
 * process reaches it through /proc, with the rights that a debugger would need, and only until its
 * maker closes it. It ends with its last mapping, so no kill can leave it behind. */
#pragma once

#include "kvstore/base/descriptors.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What the maker tells the others. */
typedef struct shared_file {
    int32_t process, descriptor;
    uint64_t token[2]; /* random, since in another container those numbers mean something else */
} shared_file;

/* The file takes no memory yet. If there can be none, its descriptor is NO_DESCRIPTOR. */
shared_file shared_file_create(size_t bytes);

/* Opens another rank's file, and allocates a range of it, so that no later use can fault. Returns
 * the descriptor, or NO_DESCRIPTOR if either cannot be done. */
int shared_file_open(const shared_file *file, size_t offset, size_t bytes);

/* Reads which NUMA nodes a process may take memory from, and what they have, from the kernel's
 * text.
 */
#pragma once

#include <stdint.h>

enum { MAX_NODES = 64 };

/* A bit for each node. */
typedef uint64_t node_set;

/* From a list such as "0-1,4". */
node_set numa_parse_nodes(const char *list);

/* The nodes that both the cpuset and a binding such as `numactl --membind` allow, given the starts
 * of /proc/self/status and /proc/self/numa_maps. */
node_set numa_bound_nodes(const char *status_lines, const char *map_lines);

typedef struct node_memory {
    int64_t total, available; /* in bytes */
} node_memory;

/* Adds a node's own meminfo file to `sum`. */
void numa_add_node(const char *lines, node_memory *sum);

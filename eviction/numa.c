#include "eviction/numa.h"

#include "kvstore/base/arith.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

node_set numa_parse_nodes(const char *list)
{
    node_set nodes = 0;
    for (char *end; isdigit((unsigned char)*list); list = end + (*end == ',')) {
        long first = strtol(list, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long node = first; node <= MIN(last, MAX_NODES - 1); node++)
            nodes |= UINT64_C(1) << node;
    }
    return nodes;
}

/* What follows `name` and any blanks, or "". */
static const char *text_after(const char *lines, const char *name)
{
    const char *at = strstr(lines, name);
    return at ? at + strlen(name) + strspn(at + strlen(name), " \t") : "";
}

node_set numa_bound_nodes(const char *status_lines, const char *map_lines)
{
    node_set allowed = numa_parse_nodes(text_after(status_lines, "Mems_allowed_list:"));
    if (!allowed) allowed = UINT64_MAX;
    /* The first mapping is the program's, and shows the process's policy: "ADDRESS bind:0-1". */
    const char *policy = text_after(map_lines, " ");
    if (strncmp(policy, "bind", strlen("bind")) != 0) return allowed;
    return allowed & numa_parse_nodes(text_after(policy, ":"));
}

static int64_t size_after(const char *lines, const char *name)
{
    return strtoll(text_after(lines, name), NULL, 10) * (int64_t)KIB;
}

/* A node has no MemAvailable, so this counts what a cgroup's reading does. */
void numa_add_node(const char *lines, node_memory *sum)
{
    sum->total += size_after(lines, " MemTotal:");
    sum->available += size_after(lines, " MemFree:") + size_after(lines, " Active(file):") +
                      size_after(lines, " Inactive(file):") + size_after(lines, " SReclaimable:") -
                      size_after(lines, " Dirty:");
}

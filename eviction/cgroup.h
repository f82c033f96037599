/* Finds the folder of this process's cgroup. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct cgroup {
    bool is_v1;
    char folder[PATH_MAX];
    size_t mount_length; /* of the start of `folder` that names the highest cgroup in view */
} cgroup;

/* The process's cgroup in the hierarchy that has `controller`, as mounted under `root`. */
bool cgroup_find(const char *root, const char *controller, cgroup *found);

/* False at the highest cgroup in view. */
bool cgroup_move_to_parent(cgroup *group);

/* The files stay open, so a reading is one pread of each, and needs no descriptor or allocation at
 * the moment when memory is short. Limits are read afresh each time: a container can be resized. */
#include "eviction/meminfo.h"

#include "eviction/cgroup.h"
#include "kvstore/base/alloc.h"
#include "kvstore/row/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LEVELS = 32, FILE_BYTES = 8192, MAX_CPU_SETS = 16 };

/* v2 throttles a cgroup that passes memory.high to a crawl, so that is a limit too. */
enum { FILE_LIMIT, FILE_HIGH, FILE_USAGE, FILE_STAT, FILE_KINDS };

typedef struct cgroup_names {
    const char *files[FILE_KINDS];
    const char *active_file, *inactive_file, *dirty; /* in the stat file, descendants included */
} cgroup_names;

static const cgroup_names v1_names = {
    {"memory.limit_in_bytes", NULL, "memory.usage_in_bytes", "memory.stat"},
    "total_active_file ",
    "total_inactive_file ",
    "total_dirty "};
static const cgroup_names v2_names = {
    {"memory.max", "memory.high", "memory.current", "memory.stat"},
    "active_file ",
    "inactive_file ",
    "file_dirty "};

/* v1 tells of a limit on an ancestor even where that is out of view. */
static const char inherited_limit[] = "hierarchical_memory_limit ";

/* One cgroup on the way from the process's up to the root. */
typedef struct level {
    int files[FILE_KINDS]; /* -1: absent */
    bool inherits_limit;
    int64_t pool;
} level;

struct meminfo {
    int host_file, resident_file;
    int64_t host;
    unsigned cpus;
    const cgroup_names *names;
    level levels[MAX_LEVELS];
    size_t level_count;
};

typedef struct contents {
    char chars[FILE_BYTES];
} contents;

static int open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    if (!name || snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX) return -1;
    return open(path, O_RDONLY | O_CLOEXEC);
}

static void close_file(int file)
{
    if (file >= 0) (void)close(file);
}

/* Empty if the file is absent or cannot be read. */
static const char *read_file(int file, contents *into)
{
    ssize_t count = 0;
    while (file >= 0 && (count = pread(file, into->chars, FILE_BYTES - 1, 0)) < 0 && errno == EINTR)
        continue;
    into->chars[MAX(count, 0)] = '\0';
    return into->chars;
}

static const char *read_once(const char *folder, const char *name, contents *into)
{
    int file = open_in(folder, name);
    read_file(file, into);
    close_file(file);
    return into->chars;
}

static int64_t number_or(const char *string, int64_t fallback)
{
    char *end;
    int64_t number = strtoll(string, &end, 10);
    return end == string || number < 0 ? fallback : number;
}

/* The number after `name` at the start of a line. */
static int64_t field_or(const char *lines, const char *name, int64_t fallback)
{
    for (const char *at = lines; (at = strstr(at, name)); at++)
        if (at == lines || at[-1] == '\n') return number_or(at + strlen(name), fallback);
    return fallback;
}

/* Positive, so that it can never be taken for "none". */
static int64_t as_name(uint64_t hash)
{
    return (int64_t)(hash >> 2) + 1;
}

/* Containers on one kernel have host names of their own, but share its boot id, and its memory. */
static int64_t name_host(const char *root)
{
    contents id;
    if (!*read_once(root, "proc/sys/kernel/random/boot_id", &id))
        (void)gethostname(id.chars, HOST_NAME_MAX + 1);
    return as_name(hash_of_string(0, id.chars));
}

static void add_level(meminfo *source, const cgroup *group)
{
    /* A cgroup's inode number is the same through every mount and namespace. */
    struct stat folder;
    if (stat(group->folder, &folder) != 0) return;
    level *added = &source->levels[source->level_count++];
    added->pool = as_name(hash_combine((uint64_t)source->host, folder.st_ino));
    for (int i = 0; i < FILE_KINDS; i++)
        added->files[i] = open_in(group->folder, source->names->files[i]);
    if (!group->is_v1 || strlen(group->folder) > group->mount_length) return;
    contents file;
    int64_t own = number_or(read_file(added->files[FILE_LIMIT], &file), INT64_MAX);
    added->inherits_limit =
        field_or(read_file(added->files[FILE_STAT], &file), inherited_limit, INT64_MAX) < own;
}

static void find_levels(meminfo *source, const char *root)
{
    cgroup group;
    if (!cgroup_find(root, "memory", &group)) return;
    source->names = group.is_v1 ? &v1_names : &v2_names;
    add_level(source, &group);
    while (source->level_count < MAX_LEVELS && cgroup_move_to_parent(&group)) {
        contents file;
        /* Before Linux 5.11, a v1 cgroup could leave its descendants unaccounted. */
        if (number_or(read_once(group.folder, "memory.use_hierarchy", &file), 1) == 0) break;
        add_level(source, &group);
    }
}

/* Rounded up. INT64_MAX without a quota. */
static int64_t cpu_quota(const cgroup *group)
{
    contents file;
    const char *line =
        read_once(group->folder, group->is_v1 ? "cpu.cfs_quota_us" : "cpu.max", &file);
    int64_t quota = number_or(line, 0);
    line = group->is_v1 ? read_once(group->folder, "cpu.cfs_period_us", &file)
                        : line + strcspn(line, " ");
    int64_t period = number_or(line, 0);
    return quota && period ? (int64_t)divide_up((uint64_t)quota, (uint64_t)period) : INT64_MAX;
}

static unsigned count_cpus(const char *root)
{
    cpu_set_t allowed[MAX_CPU_SETS];
    int64_t cpus = sched_getaffinity(0, sizeof allowed, allowed) == 0
                       ? CPU_COUNT_S(sizeof allowed, allowed)
                       : sysconf(_SC_NPROCESSORS_ONLN);
    cgroup group;
    for (bool more = cgroup_find(root, "cpu", &group); more; more = cgroup_move_to_parent(&group)) {
        int64_t quota = cpu_quota(&group);
        cpus = MIN(cpus, quota);
    }
    return (unsigned)MAX(cpus, 1);
}

status meminfo_open(const char *root, meminfo **source)
{
    meminfo *opened;
    *source = NULL;
    TRY(ALLOC(opened, 1));
    opened->host_file = open_in(root, "proc/meminfo");
    if (opened->host_file < 0) {
        status result = FAIL(STATUS_IO_ERROR, "cannot open %s/proc/meminfo: %m", root);
        free(opened);
        return result;
    }
    opened->resident_file = open_in(root, "proc/self/statm");
    opened->host = name_host(root);
    opened->cpus = count_cpus(root);
    find_levels(opened, root);
    *source = opened;
    return STATUS_OK;
}

void meminfo_close(meminfo *source)
{
    if (!source) return;
    for (size_t i = 0; i < source->level_count; i++)
        for (int kind = 0; kind < FILE_KINDS; kind++) close_file(source->levels[i].files[kind]);
    close_file(source->host_file);
    close_file(source->resident_file);
    free(source);
}

static status read_host(const meminfo *source, memory_reading *reading)
{
    contents file;
    const char *lines = read_file(source->host_file, &file);
    int64_t total = field_or(lines, "MemTotal:", 0),
            available = field_or(lines, "MemAvailable:", -1);
    if (!total || available < 0)
        return FAIL(STATUS_IO_ERROR, "/proc/meminfo gives no MemTotal and MemAvailable");
    reading->shared_total = total * (int64_t)KIB;
    reading->shared_free = available * (int64_t)KIB;
    reading->pool = source->host;
    return STATUS_OK;
}

static int64_t level_limit(const level *group)
{
    contents file;
    if (group->inherits_limit)
        return field_or(read_file(group->files[FILE_STAT], &file), inherited_limit, INT64_MAX);
    int64_t limit = number_or(read_file(group->files[FILE_LIMIT], &file), INT64_MAX);
    int64_t high = number_or(read_file(group->files[FILE_HIGH], &file), INT64_MAX);
    return MIN(limit, high);
}

/* Usage less the clean file cache. The file lists leave out shared memory, which `cache` and `file`
 * include although it cannot be reclaimed. */
static int64_t level_usage(const level *group, const cgroup_names *names)
{
    contents file;
    int64_t usage = number_or(read_file(group->files[FILE_USAGE], &file), 0);
    const char *lines = read_file(group->files[FILE_STAT], &file);
    int64_t reclaimable = field_or(lines, names->active_file, 0) +
                          field_or(lines, names->inactive_file, 0) -
                          field_or(lines, names->dirty, 0);
    return usage - CLAMP(reclaimable, 0, usage);
}

static status read_own_limit(const meminfo *source, int64_t limit, memory_reading *reading)
{
    reading->limit = reading->limit_free = INT64_MAX;
    if (limit <= 0) return STATUS_OK;
    contents file;
    const char *sizes = read_file(source->resident_file, &file);
    int64_t pages = number_or(sizes + strcspn(sizes, " "), -1);
    if (pages < 0) return FAIL(STATUS_IO_ERROR, "/proc/self/statm gives no resident set size");
    reading->limit = limit;
    reading->limit_free = limit - pages * sysconf(_SC_PAGESIZE);
    return STATUS_OK;
}

status meminfo_read(const meminfo *source, int64_t limit, memory_reading *reading)
{
    TRY(read_host(source, reading));
    int64_t host_total = reading->shared_total;
    for (size_t i = 0; i < source->level_count; i++) {
        const level *group = &source->levels[i];
        int64_t total = level_limit(group);
        if (total >= host_total) continue; /* no limit, and so no need for the costly stat file */
        int64_t headroom = total - level_usage(group, source->names);
        reading->shared_total = MIN(reading->shared_total, total);
        if (headroom > reading->shared_free) continue;
        reading->shared_free = headroom;
        reading->pool = group->pool;
    }
    return read_own_limit(source, limit, reading);
}

int64_t meminfo_host(const meminfo *source)
{
    return source->host;
}

unsigned meminfo_cpus(const meminfo *source)
{
    return source->cpus;
}

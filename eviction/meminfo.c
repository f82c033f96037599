/* The files stay open, so a reading is one pread of each, and needs no descriptor or allocation at
 * the moment when memory is short. Limits are read afresh each time: a container can be resized. */
#include "eviction/meminfo.h"

#include "eviction/cgroup.h"
#include "eviction/code_pages.h"
#include "eviction/numa.h"
#include "kvstore/base/alloc.h"
#include "kvstore/base/budget.h"
#include "kvstore/row/hash.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LEVELS = 32, MAX_CPU_LIMITS = MEMINFO_NAMES - MAX_LEVELS - 1 };
enum { FILE_BYTES = 8192, MAX_CPU_SETS = 16, OVERCOMMIT_NEVER = 2 };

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

/* Something that ranks may share. */
typedef struct shared_name {
    int64_t name;
    uint32_t ranks;
} shared_name;

/* One cgroup on the way from the process's up to the root. */
typedef struct level {
    int files[FILE_KINDS]; /* -1: absent */
    bool inherits_limit;
    shared_name pool;
} level;

typedef struct cpu_limit {
    int64_t cpus;
    shared_name owner;
} cpu_limit;

struct meminfo {
    int host_file, status_file;
    bool never_overcommits;
    int64_t code_at_open;
    int node_files[MAX_NODES]; /* only if the process is bound to some of the host's nodes */
    size_t node_count;
    shared_name nodes;
    const cgroup_names *names;
    level levels[MAX_LEVELS];
    size_t level_count;
    cpu_limit cpu_limits[MAX_CPU_LIMITS]; /* the host, the affinity, and then the quotas */
    size_t cpu_limit_count;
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

static const shared_name *host_of(const meminfo *source)
{
    return &source->cpu_limits[0].owner;
}

/* A cgroup's inode number is the same through every mount and namespace. 0 if it is out of view. */
static int64_t name_cgroup(const meminfo *source, const cgroup *group, const char *controller)
{
    struct stat folder;
    if (stat(group->folder, &folder) != 0) return 0;
    uint64_t hierarchy = hash_of_string((uint64_t)host_of(source)->name, controller);
    return as_name(hash_combine(hierarchy, folder.st_ino));
}

static void add_level(meminfo *source, const cgroup *group)
{
    int64_t name = name_cgroup(source, group, "memory");
    if (!name) return;
    level *added = &source->levels[source->level_count++];
    added->pool = (shared_name){name, 1};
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

static void add_cpu_limit(meminfo *source, int64_t cpus, int64_t name)
{
    if (source->cpu_limit_count < MAX_CPU_LIMITS)
        source->cpu_limits[source->cpu_limit_count++] = (cpu_limit){cpus, {name, 1}};
}

static void find_cpu_limits(meminfo *source, const char *root)
{
    add_cpu_limit(source, sysconf(_SC_NPROCESSORS_ONLN), name_host(root));
    /* A launcher that binds ranks to cores gives each an affinity of its own. */
    cpu_set_t allowed[MAX_CPU_SETS];
    if (sched_getaffinity(0, sizeof allowed, allowed) == 0) {
        uint64_t name = (uint64_t)host_of(source)->name;
        for (size_t i = 0; i < sizeof allowed; i++)
            name = hash_combine(name, ((const unsigned char *)allowed)[i]);
        add_cpu_limit(source, CPU_COUNT_S(sizeof allowed, allowed), as_name(name));
    }
    cgroup group;
    for (bool more = cgroup_find(root, "cpu", &group); more; more = cgroup_move_to_parent(&group)) {
        int64_t quota = cpu_quota(&group);
        if (quota != INT64_MAX) add_cpu_limit(source, quota, name_cgroup(source, &group, "cpu"));
    }
}

static void find_nodes(meminfo *source, const char *root)
{
    contents status_lines, maps;
    node_set bound = numa_bound_nodes(read_file(source->status_file, &status_lines),
                                      read_once(root, "proc/self/numa_maps", &maps));
    node_set all = numa_parse_nodes(read_once(root, "sys/devices/system/node/has_memory", &maps));
    source->nodes = (shared_name){0, 1};
    if (!(all & ~bound)) return;
    source->nodes.name = as_name(hash_combine((uint64_t)host_of(source)->name, all & bound));
    for (int node = 0; node < MAX_NODES; node++) {
        char name[64];
        (void)snprintf(name, sizeof name, "sys/devices/system/node/node%d/meminfo", node);
        if ((all & bound) >> node & 1)
            source->node_files[source->node_count++] = open_in(root, name);
    }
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
    opened->status_file = open_in(root, "proc/self/status");
    contents mode;
    opened->never_overcommits =
        number_or(read_once(root, "proc/sys/vm/overcommit_memory", &mode), 0) == OVERCOMMIT_NEVER;
    int pagemap = open_in(root, "proc/self/pagemap");
    opened->code_at_open = resident_code_bytes(pagemap);
    close_file(pagemap);
    find_cpu_limits(opened, root);
    find_nodes(opened, root);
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
    for (size_t i = 0; i < source->node_count; i++) close_file(source->node_files[i]);
    close_file(source->status_file);
    free(source);
}

/* ---- Who shares what ---- */

static size_t shared_count(const meminfo *source)
{
    return source->level_count + source->cpu_limit_count + 1;
}

#define SHARED_AT(source, i)                                                                       \
    ((i) < (source)->level_count       ? &(source)->levels[i].pool                                 \
     : (i) + 1 == shared_count(source) ? &(source)->nodes                                          \
                                       : &(source)->cpu_limits[(i) - (source)->level_count].owner)

void meminfo_names(const meminfo *source, int64_t names[MEMINFO_NAMES])
{
    for (size_t i = 0; i < MEMINFO_NAMES; i++)
        names[i] = i < shared_count(source) ? SHARED_AT(source, i)->name : 0;
}

void meminfo_count_ranks(meminfo *source, const int64_t *names, size_t count)
{
    for (size_t i = 0; i < shared_count(source); i++) {
        shared_name *shared = SHARED_AT(source, i);
        uint32_t ranks = 0;
        for (size_t n = 0; shared->name && n < count; n++) ranks += names[n] == shared->name;
        shared->ranks = MAX(ranks, 1);
    }
}

void meminfo_assume_ranks(meminfo *source, uint32_t ranks)
{
    for (size_t i = 0; i < shared_count(source); i++) SHARED_AT(source, i)->ranks = ranks;
}

/* ---- Readings ---- */

static void add_pool(memory_reading *reading, const shared_name *pool, int64_t total,
                     int64_t free_bytes)
{
    reading->shared_total = MIN(reading->shared_total, total);
    reading->shared_part = MIN(reading->shared_part, total / pool->ranks);
    if (free_bytes > reading->shared_free) return;
    reading->shared_free = free_bytes;
    reading->pool = pool->name;
    reading->pool_ranks = pool->ranks;
}

/* The bytes that a line gives in kB. */
static int64_t size_field(const char *lines, const char *name)
{
    return field_or(lines, name, 0) * (int64_t)KIB;
}

static status read_host(const meminfo *source, memory_reading *reading, int64_t *total)
{
    contents file;
    const char *lines = read_file(source->host_file, &file);
    *total = size_field(lines, "MemTotal:");
    if (!*total || field_or(lines, "MemAvailable:", -1) < 0)
        return FAIL(STATUS_IO_ERROR, "/proc/meminfo gives no MemTotal and MemAvailable");
    reading->shared_free = reading->shared_total = reading->shared_part = INT64_MAX;
    add_pool(reading, host_of(source), *total, size_field(lines, "MemAvailable:"));
    if (!source->never_overcommits) return STATUS_OK;
    int64_t most = size_field(lines, "CommitLimit:");
    add_pool(reading, host_of(source), most, most - size_field(lines, "Committed_AS:"));
    return STATUS_OK;
}

static void read_nodes(const meminfo *source, memory_reading *reading)
{
    node_memory sum = {0};
    contents file;
    for (size_t i = 0; i < source->node_count; i++)
        numa_add_node(read_file(source->node_files[i], &file), &sum);
    if (sum.total) add_pool(reading, &source->nodes, sum.total, sum.available);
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

/* Usage less the clean file cache, and the kernel's caches of names and inodes, which only v2
 * tells. The file lists leave out shared memory, which `cache` and `file` include although it
 * cannot be reclaimed. */
static int64_t level_usage(const level *group, const cgroup_names *names)
{
    contents file;
    int64_t usage = number_or(read_file(group->files[FILE_USAGE], &file), 0);
    const char *lines = read_file(group->files[FILE_STAT], &file);
    int64_t reclaimable =
        field_or(lines, names->active_file, 0) + field_or(lines, names->inactive_file, 0) +
        field_or(lines, "slab_reclaimable ", 0) - field_or(lines, names->dirty, 0);
    return usage - CLAMP(reclaimable, 0, usage);
}

process_memory meminfo_process(const meminfo *source)
{
    contents file;
    const char *lines = read_file(source->status_file, &file);
    int64_t file_pages = size_field(lines, "RssFile:");
    return (process_memory){size_field(lines, "VmRSS:") - file_pages, file_pages,
                            size_field(lines, "VmHWM:"), size_field(lines, "VmSize:"),
                            size_field(lines, "VmData:")};
}

static void add_own_limit(memory_reading *reading, const char *name, int64_t limit, int64_t used)
{
    int64_t as_resident = MAX(limit - (used - reading->process.resident), 1);
    if (as_resident < reading->limit) {
        reading->limit = as_resident;
        reading->limit_name = name;
    }
    reading->limit_free = MIN(reading->limit_free, limit - used);
}

static void add_rlimit(memory_reading *reading, const char *name, int resource, int64_t used)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= INT64_MAX) return;
    add_own_limit(reading, name, (int64_t)limit.rlim_cur, used);
}

static status read_own_limits(const meminfo *source, int64_t limit, memory_reading *reading)
{
    process_memory process = reading->process = meminfo_process(source);
    reading->limit = reading->limit_free = INT64_MAX;
    reading->limit_name = NULL;
    add_rlimit(reading, "RLIMIT_AS", RLIMIT_AS, process.mapped);
    add_rlimit(reading, "RLIMIT_DATA", RLIMIT_DATA, process.data);
    int64_t mappable = reading->limit_free;
    if (limit > 0 && !process.resident)
        return FAIL(STATUS_IO_ERROR, "/proc/self/status gives no resident set size");
    if (limit > 0) add_own_limit(reading, "memory.limit", limit, process.resident);
    reading->mappings_count = mappable == reading_free(reading);
    reading->code = reading->limit_free < mappable
                        ? MIN(process.file_pages, source->code_at_open + LATER_CODE_BYTES)
                        : 0;
    return STATUS_OK;
}

status meminfo_read(const meminfo *source, int64_t limit, memory_reading *reading)
{
    int64_t host_total;
    TRY(read_host(source, reading, &host_total));
    read_nodes(source, reading);
    for (size_t i = 0; i < source->level_count; i++) {
        const level *group = &source->levels[i];
        int64_t total = level_limit(group);
        /* A cgroup with no limit has no need of its costly stat file. */
        if (total < host_total)
            add_pool(reading, &group->pool, total, total - level_usage(group, source->names));
    }
    return read_own_limits(source, limit, reading);
}

int64_t meminfo_host(const meminfo *source)
{
    return host_of(source)->name;
}

unsigned meminfo_cpus(const meminfo *source)
{
    int64_t cpus = INT32_MAX;
    for (size_t i = 0; i < source->cpu_limit_count; i++)
        cpus = MIN(cpus, source->cpu_limits[i].cpus / source->cpu_limits[i].owner.ranks);
    return (unsigned)MAX(cpus, 1);
}

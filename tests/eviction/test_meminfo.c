/* Memory readings on fixture trees laid out as /proc and /sys/fs/cgroup are. Sizes are in MiB. */
#include "eviction/meminfo.h"
#include "tests/support/testing.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

enum { HOST_TOTAL = 16384, HOST_FREE = 12000, UNLIMITED = -1 };

#define OTHER_MOUNTS "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
#define V2_MOUNT(top, point)                                                                       \
    "30 22 0:26 " top " " point " rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
#define V1_MOUNT(top, controllers)                                                                 \
    "31 22 0:27 " top " /cg/" controllers " rw,nosuid - cgroup cgroup rw," controllers "\n"

static char *root;

static void put(const char *folder, const char *name, const char *format, ...) PRINTF_LIKE(3);
static void put(const char *folder, const char *name, const char *format, ...)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s%s/%s", root, folder, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        (void)mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(file, format, arguments);
    va_end(arguments);
    assert_int_equal(fclose(file), 0);
}

static long long bytes(long long mib)
{
    return mib * (long long)MIB;
}

static void put_host(int available)
{
    put("/proc", "meminfo", "MemTotal: %d kB\nMemFree:  1024 kB\nMemAvailable:   %d kB\n",
        HOST_TOTAL * 1024, available * 1024);
}

static void put_process(const char *memberships, const char *mounts)
{
    put("/proc/self", "cgroup", "%s", memberships);
    put("/proc/self", "mountinfo", OTHER_MOUNTS "%s", mounts);
}

/* In both versions, 100 of the usage is clean file cache, 20 is dirty, and 50 is shared memory. */
static void put_v2(const char *folder, int limit, int usage)
{
    if (limit == UNLIMITED)
        put(folder, "memory.max", "max\n");
    else
        put(folder, "memory.max", "%lld\n", bytes(limit));
    put(folder, "memory.high", "max\n");
    put(folder, "memory.current", "%lld\n", bytes(usage));
    put(folder, "memory.stat",
        "anon 1\nfile %lld\nshmem %lld\nfile_dirty %lld\ninactive_file %lld\nactive_file %lld\n",
        bytes(170), bytes(50), bytes(20), bytes(90), bytes(30));
}

static void put_v1(const char *folder, int limit, int usage, int inherited)
{
    const long long none = 9223372036854771712;
    put(folder, "memory.limit_in_bytes", "%lld\n", limit == UNLIMITED ? none : bytes(limit));
    put(folder, "memory.usage_in_bytes", "%lld\n", bytes(usage));
    put(folder, "memory.stat",
        "cache 1\ndirty 2\ninactive_file 3\nactive_file 4\nhierarchical_memory_limit %lld\n"
        "total_cache %lld\ntotal_dirty %lld\ntotal_inactive_file %lld\ntotal_active_file %lld\n",
        inherited == UNLIMITED ? none : bytes(inherited), bytes(170), bytes(20), bytes(90),
        bytes(30));
}

static void put_status(int anonymous, int shared, int file, const char *more)
{
    put("/proc/self", "status",
        "VmHWM:\t1 kB\nVmRSS:\t%d kB\nRssAnon:\t%d kB\nRssFile:\t%d kB\nRssShmem:\t%d kB\n%s",
        (anonymous + shared + file) * 1024, anonymous * 1024, file * 1024, shared * 1024, more);
}

static int make_tree(void **state)
{
    (void)state;
    root = temp_folder_create();
    put_host(HOST_FREE);
    put("/proc/sys/kernel/random", "boot_id", "one\n");
    return 0;
}

static int remove_tree(void **state)
{
    (void)state;
    temp_folder_remove(root);
    return 0;
}

static meminfo *open_tree(void)
{
    meminfo *source;
    assert_ok(meminfo_open(root, &source));
    return source;
}

/* Returns the pool. */
static int64_t expect_from(const meminfo *source, int free_mib, int total_mib)
{
    memory_reading reading;
    assert_ok(meminfo_read(source, 0, &reading));
    assert_int_equal(reading_free(&reading), bytes(free_mib));
    assert_int_equal(reading_total(&reading), bytes(total_mib));
    return reading.pool;
}

static int64_t expect(int free_mib, int total_mib)
{
    meminfo *source = open_tree();
    int64_t pool = expect_from(source, free_mib, total_mib);
    meminfo_close(source);
    return pool;
}

static void without_a_limit_the_host_counts(void **state)
{
    (void)state;
    int64_t host = expect(HOST_FREE, HOST_TOTAL);
    put_process("0::/job\n", V2_MOUNT("/", "/cg"));
    put_v2("/cg/job", UNLIMITED, 9000);
    assert_int_equal(expect(HOST_FREE, HOST_TOTAL), host);
    put_process("4:memory:/job\n", V1_MOUNT("/", "memory"));
    put_v1("/cg/memory", UNLIMITED, 9000, UNLIMITED);
    put_v1("/cg/memory/job", UNLIMITED, 9000, UNLIMITED);
    assert_int_equal(expect(HOST_FREE, HOST_TOTAL), host);
    put("/proc/sys/kernel/random", "boot_id", "two\n");
    assert_int_not_equal(expect(HOST_FREE, HOST_TOTAL), host);
}

static void v2_is_followed_as_it_changes(void **state)
{
    (void)state;
    put_process("0::/job\n", V2_MOUNT("/", "/cg"));
    put_v2("/cg/job", 1000, 600);
    meminfo *source = open_tree();
    assert_int_not_equal(expect_from(source, 500, 1000), meminfo_host(source));
    put_v2("/cg/job", 2000, 2150);
    expect_from(source, -50, 2000);
    put_v2("/cg/job", 2000, 600);
    put("/cg/job", "memory.high", "%lld\n", bytes(800));
    expect_from(source, 300, 800);
    put_host(200);
    assert_int_equal(expect_from(source, 200, 800), meminfo_host(source));
    meminfo_close(source);
}

static void a_hybrid_host_keeps_memory_on_v1(void **state)
{
    (void)state;
    put_process("0::/job\n5:cpu,cpuacct:/other\n4:blkio,memory:/job\n1:name=systemd:/other\n",
                V2_MOUNT("/", "/cg/unified") V1_MOUNT("/", "cpu,cpuacct")
                    V1_MOUNT("/", "blkio,memory"));
    put_v2("/cg/unified/job", 10, 5);
    put_v1("/cg/blkio,memory/job", 1000, 600, 1000);
    expect(500, 1000);
}

static void the_least_headroom_may_be_an_ancestor_s(void **state)
{
    (void)state;
    put_v2("/cg/pod", 4000, 3900);
    put_v2("/cg/pod/slice", UNLIMITED, 700);
    put_v2("/cg/pod/slice/a", 1000, 600);
    put_v2("/cg/pod/slice/b", UNLIMITED, 100);
    put_process("0::/pod/slice/a\n", V2_MOUNT("/", "/cg"));
    int64_t pod = expect(200, 1000);
    put_process("0::/pod/slice/b\n", V2_MOUNT("/", "/cg"));
    assert_int_equal(expect(200, 4000), pod);
    put_v2("/cg/pod/slice/b", 150, 200);
    assert_int_not_equal(expect(50, 150), pod);

    put_process("4:memory:/pod/a\n", V1_MOUNT("/", "memory"));
    put_v1("/cg/memory/pod", 4000, 3900, 4000);
    put_v1("/cg/memory/pod/a", UNLIMITED, 600, 4000);
    expect(200, 4000);
    put("/cg/memory/pod", "memory.use_hierarchy", "0\n");
    expect(HOST_FREE, HOST_TOTAL);
}

static void a_container_sees_its_own_cgroup_at_the_mount(void **state)
{
    (void)state;
    put_v2("/cg", 1000, 600);
    put_process("0::/\n", V2_MOUNT("/", "/cg")); /* a cgroup namespace */
    expect(500, 1000);
    put_process("0::/../moved\n", V2_MOUNT("/", "/cg"));
    put_v2("/moved", 10, 5);
    expect(500, 1000);

    put_process("4:memory:/docker/abc/worker\n", V1_MOUNT("/docker/abc", "memory"));
    put_v1("/cg/memory", UNLIMITED, 600, 3000); /* the limit is on /docker, out of view */
    put_v1("/cg/memory/worker", UNLIMITED, 300, 3000);
    expect(2500, 3000);
    put_v1("/cg/memory/worker", 700, 300, 700);
    expect(500, 700);
}

static void the_mount_with_the_widest_view_is_used(void **state)
{
    (void)state;
    put_v2("/own", 1000, 600);
    put_v2("/host cg/pod", 2000, 1900);
    put_v2("/host cg/pod/a", 1000, 600);
    put_process("0::/pod/a\n",
                V2_MOUNT("/po", "/wrong") V2_MOUNT("/", "/host\\040cg") V2_MOUNT("/pod/a", "/own"));
    expect(200, 1000);
    put_process("0::/pod/a\n", V2_MOUNT("/", "/own") V2_MOUNT("/pod/a", "/own")); /* mounted over */
    put_v2("/own/pod/a", 10, 5);
    expect(500, 1000);
}

static void memory_limit_is_held_against_the_resident_set(void **state)
{
    (void)state;
    put_status(250, 50, 0, "");
    meminfo *source = open_tree();
    memory_reading reading;
    assert_ok(meminfo_read(source, bytes(256), &reading));
    assert_int_equal(reading_free(&reading), bytes(-44));
    assert_int_equal(reading_total(&reading), bytes(256));
    assert_int_equal(reading.shared_free, bytes(HOST_FREE));
    put("/proc", "meminfo", "MemFree: 1 kB\n");
    assert_refused(meminfo_read(source, 0, &reading), STATUS_IO_ERROR, "MemAvailable");
    meminfo_close(source);
    assert_refused(meminfo_open("/no/such", &source), STATUS_IO_ERROR, "/no/such/proc/meminfo");
}

static void pages_of_mapped_files_do_not_count_against_memory_limit(void **state)
{
    (void)state;
    put_status(100, 50, 2, "");
    meminfo *source = open_tree();
    memory_reading reading;
    assert_ok(meminfo_read(source, bytes(256), &reading));
    assert_int_equal(reading.code, bytes(2));
    put_status(100, 50, 5000, "");
    assert_ok(meminfo_read(source, bytes(256), &reading));
    assert_int_equal(reading_free(&reading), bytes(106));
    assert_in_range(reading.code, bytes(2), bytes(20));
    meminfo_close(source);
}

static void a_cgroup_s_reclaimable_slabs_are_free(void **state)
{
    (void)state;
    put_process("0::/job\n", V2_MOUNT("/", "/cg"));
    put_v2("/cg/job", 1000, 900);
    put("/cg/job", "memory.stat", "slab_reclaimable %lld\nslab_unreclaimable %lld\nslab %lld\n",
        bytes(400), bytes(30), bytes(430));
    expect(500, 1000);
}

static void without_overcommit_the_commit_limit_counts(void **state)
{
    (void)state;
    put("/proc", "meminfo",
        "MemTotal: %d kB\nMemAvailable: %d kB\nCommitLimit: %d kB\nCommitted_AS: %d kB\n",
        HOST_TOTAL * 1024, HOST_FREE * 1024, 8000 * 1024, 7000 * 1024);
    for (int mode = 0; mode <= 2; mode++) {
        put("/proc/sys/vm", "overcommit_memory", "%d\n", mode);
        expect(mode == 2 ? 1000 : HOST_FREE, mode == 2 ? 8000 : HOST_TOTAL);
    }
}

static void a_process_that_is_bound_to_nodes_has_only_their_memory(void **state)
{
    (void)state;
    put("/sys/devices/system/node", "has_memory", "0-3\n");
    for (int node = 0; node < 4; node++) {
        char folder[64];
        (void)snprintf(folder, sizeof folder, "/sys/devices/system/node/node%d", node);
        put(folder, "meminfo",
            "Node 0 MemTotal: %d kB\nNode 0 MemFree: %d kB\nNode 0 Active(anon): 9 kB\nNode 0 "
            "Active(file): 30720 kB\nNode 0 Inactive(file): 81920 kB\nNode 0 Dirty: 20480 kB\n"
            "Node 0 SReclaimable: 10240 kB\n",
            4096 * 1024, 1000 * node * 1024);
    }
    static const struct {
        const char *cpuset, *policy;
        int free, total;
    } cases[] = {{"0-3", "default", HOST_FREE, HOST_TOTAL},
                 {"0-3", "prefer:1", HOST_FREE, HOST_TOTAL},
                 {"0-3", "interleave:0-1", HOST_FREE, HOST_TOTAL},
                 {"0-3", "bind:1", 1100, 4096},
                 {"0-3", "bind=static:0,2-3", 5300, 3 * 4096},
                 {"2-3", "default", 5200, 2 * 4096},
                 {"2-3", "bind:1-2", 2100, 4096}};
    int64_t pools[COUNT_OF(cases)];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        put("/proc/self", "status", "Mems_allowed:\tf\nMems_allowed_list:\t%s\n", cases[i].cpuset);
        put("/proc/self", "numa_maps", "55e000 %s file=/bin/a N0=2\n55f000 bind:3 anon=1\n",
            cases[i].policy);
        pools[i] = expect(cases[i].free, cases[i].total);
    }
    assert_true(pools[0] == pools[1] && pools[0] != pools[3] && pools[3] != pools[6]);
}

static int cpus(void)
{
    meminfo *source = open_tree();
    int count = (int)meminfo_cpus(source);
    meminfo_close(source);
    return count;
}

static void a_quota_cuts_down_the_cpus(void **state)
{
    (void)state;
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    put_process("0::/pod/a\n", V2_MOUNT("/", "/cg"));
    put("/cg/pod/a", "cpu.max", "max 100000\n");
    assert_int_equal(cpus(), CPU_COUNT(&allowed));
    put("/cg/pod", "cpu.max", "150000 100000\n");
    assert_int_equal(cpus(), MIN(CPU_COUNT(&allowed), 2));
    put("/cg/pod", "cpu.max", "50000 100000\n");
    assert_int_equal(cpus(), 1);

    put_process("6:cpuset:/x\n5:cpu,cpuacct:/a\n",
                V1_MOUNT("/", "cpuset") V1_MOUNT("/", "cpu,cpuacct"));
    put("/cg/cpu,cpuacct/a", "cpu.cfs_period_us", "100000\n");
    put("/cg/cpu,cpuacct/a", "cpu.cfs_quota_us", "-1\n");
    assert_int_equal(cpus(), CPU_COUNT(&allowed));
    put("/cg/cpu,cpuacct/a", "cpu.cfs_quota_us", "100000\n");
    assert_int_equal(cpus(), 1);
}

enum { PODS = 4, POD_RANKS = 2 };

/* Opens the first of the ranks, which lie in /node/pod-N. */
static meminfo *open_among(int ranks, int ranks_per_pod)
{
    int64_t names[PODS * POD_RANKS][MEMINFO_NAMES];
    meminfo *source = NULL;
    for (int r = ranks - 1; r >= 0; r--) {
        char membership[64];
        (void)snprintf(membership, sizeof membership, "0::/node/pod-%d\n", r / ranks_per_pod);
        put_process(membership, V2_MOUNT("/", "/cg"));
        meminfo_close(source);
        source = open_tree();
        meminfo_names(source, names[r]);
    }
    meminfo_count_ranks(source, (int64_t *)names, (size_t)ranks * MEMINFO_NAMES);
    return source;
}

static void expect_share(int ranks, int ranks_per_pod, int share_mib, uint32_t pool_ranks)
{
    meminfo *source = open_among(ranks, ranks_per_pod);
    memory_reading reading;
    assert_ok(meminfo_read(source, 0, &reading));
    assert_int_equal(reading_share(&reading), bytes(share_mib));
    assert_int_equal(reading.pool_ranks, pool_ranks);
    meminfo_close(source);
}

static void a_cgroup_is_shared_by_the_ranks_inside_it(void **state)
{
    (void)state;
    const char *const pods[PODS] = {"/cg/node/pod-0", "/cg/node/pod-1", "/cg/node/pod-2",
                                    "/cg/node/pod-3"};
    put_v2("/cg/node", UNLIMITED, 600);
    for (int pod = 0; pod < PODS; pod++) put_v2(pods[pod], 3000, 600);
    expect_share(4, 1, 3000, 1);
    expect_share(8, 2, 1500, 2);
    put_v2("/cg/node", 4000, 3900);
    expect_share(4, 1, 1000, 4);
    put_v2("/cg/node", UNLIMITED, 600);
    put_v2(pods[0], 10000, 600);
    expect_share(4, 1, HOST_TOTAL / 4, 1);

    /* Only the names differ here from those of a rank on another host, or on other CPUs. */
    put(pods[0], "cpu.max", "200000 100000\n");
    meminfo *source = open_among(1, 1);
    int64_t names[2][MEMINFO_NAMES] = {0};
    meminfo_names(source, names[0]);
    size_t quota = MEMINFO_NAMES - 1;
    while (!names[0][quota]) quota--;
    unsigned alone = meminfo_cpus(source);
    meminfo_count_ranks(source, (int64_t *)names, 2 * MEMINFO_NAMES);
    assert_int_equal(meminfo_cpus(source), alone);
    names[1][quota] = names[0][quota];
    meminfo_count_ranks(source, (int64_t *)names, 2 * MEMINFO_NAMES);
    assert_int_equal(meminfo_cpus(source), 1);
    meminfo_close(source);
}

/* The limits are far above anything real, even under a sanitizer. */
static void resource_limits_are_held_against_the_mappings(void **state)
{
    (void)state;
    const long long cap = 1LL << 56;
    put("/proc/self", "status", "VmSize: %lld kB\nVmRSS: %d kB\nVmData: %lld kB\n",
        (cap - bytes(500)) / 1024, 300 * 1024, (cap - bytes(200)) / 1024);
    const int resources[] = {RLIMIT_AS, RLIMIT_DATA}, free_mib[] = {500, 200};
    for (size_t i = 0; i < COUNT_OF(resources); i++) {
        struct rlimit old;
        assert_int_equal(getrlimit(resources[i], &old), 0);
        assert_int_equal(setrlimit(resources[i], &(struct rlimit){(rlim_t)cap, old.rlim_max}), 0);
        expect(free_mib[i], free_mib[i] + 300);
        assert_int_equal(setrlimit(resources[i], &old), 0);
    }
}

static void this_machine_shows_memory_being_taken(void **state)
{
    (void)state;
    meminfo *source;
    memory_reading before, after;
    struct sysinfo host;
    assert_ok(meminfo_open("", &source));
    assert_ok(meminfo_read(source, GIB, &before));
    volatile char *taken = malloc(64 * MIB);
    for (size_t i = 0; i < 64 * MIB; i += KIB) taken[i] = 1;
    assert_ok(meminfo_read(source, GIB, &after));
    assert_true(before.limit_free - after.limit_free > bytes(56));
    assert_int_equal(sysinfo(&host), 0);
    assert_in_range(after.shared_total, after.shared_free, host.totalram * host.mem_unit);
    free((void *)taken);
    meminfo_close(source);
}

static void a_data_set_that_was_read_before_open_is_not_taken_for_code(void **state)
{
    (void)state;
    const size_t size = 128 * MIB;
    char path[] = "/var/tmp/ebbkv-data-XXXXXX"; /* the temporary folder may be memory */
    FILE *file = fdopen(mkstemp(path), "w+");
    assert_true(file && unlink(path) == 0 && ftruncate(fileno(file), (off_t)size) == 0);
    const volatile char *data = mmap(NULL, size, PROT_READ, MAP_SHARED, fileno(file), 0);
    memory_reading readings[2];
    for (size_t i = 0; i < COUNT_OF(readings); i++) {
        meminfo *source;
        assert_ok(meminfo_open("", &source));
        assert_ok(meminfo_read(source, 100 * GIB, &readings[i]));
        meminfo_close(source);
        for (size_t at = 0; at < size; at += 4 * KIB) assert_int_equal(data[at], 0);
    }
    assert_true(readings[0].code > bytes(1) && readings[0].code == readings[0].process.file_pages);
    assert_true(readings[1].code < readings[0].code + bytes(20));
    assert_true(readings[1].limit_free > readings[0].limit_free - bytes(20));
    assert_true(munmap((void *)data, size) == 0 && fclose(file) == 0);
}

#define tree_test(test) cmocka_unit_test_setup_teardown(test, make_tree, remove_tree)

int main(void)
{
    const struct CMUnitTest tests[] = {
        tree_test(without_a_limit_the_host_counts),
        tree_test(v2_is_followed_as_it_changes),
        tree_test(a_hybrid_host_keeps_memory_on_v1),
        tree_test(the_least_headroom_may_be_an_ancestor_s),
        tree_test(a_container_sees_its_own_cgroup_at_the_mount),
        tree_test(the_mount_with_the_widest_view_is_used),
        tree_test(memory_limit_is_held_against_the_resident_set),
        tree_test(pages_of_mapped_files_do_not_count_against_memory_limit),
        tree_test(a_cgroup_s_reclaimable_slabs_are_free),
        tree_test(without_overcommit_the_commit_limit_counts),
        tree_test(a_process_that_is_bound_to_nodes_has_only_their_memory),
        tree_test(a_quota_cuts_down_the_cpus),
        tree_test(a_cgroup_is_shared_by_the_ranks_inside_it),
        tree_test(resource_limits_are_held_against_the_mappings),
        cmocka_unit_test(a_data_set_that_was_read_before_open_is_not_taken_for_code),
        cmocka_unit_test(this_machine_shows_memory_being_taken),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

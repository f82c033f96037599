#include "tests/support/process.h"

#include "tests/support/testing.h"

#include <ebbkv.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

bool long_tests(void)
{
    const char *wanted = getenv("EBBKV_LONG_TESTS");
    return wanted && strcmp(wanted, "1") == 0;
}

/* Outside a git checkout, the release stands in for the commit. */
static void read_commit(char commit[16])
{
    FILE *git = popen("git -C '" SOURCE_DIR "' rev-parse HEAD 2>/dev/null", "r");
    assert_non_null(git);
    if (fscanf(git, "%12s", commit) != 1) memcpy(commit, EBB_VERSION, sizeof EBB_VERSION);
    (void)pclose(git);
}

uint64_t sampling_seed(void)
{
    char commit[16];
    const char *seed = getenv("EBBKV_TEST_SEED");
    if (!seed) {
        read_commit(commit);
        seed = commit;
    }
    print_message("EBBKV_TEST_SEED=%s samples these points again\n", seed);
    return hash_of_string(0, seed);
}

int64_t status_bytes(const char *key)
{
    FILE *file = fopen("/proc/self/status", "r");
    assert_non_null(file);
    int64_t kib = -1;
    for (char line[256]; kib < 0 && fgets(line, sizeof line, file);)
        if (strncmp(line, key, strlen(key)) == 0) kib = strtoll(line + strlen(key), NULL, 10);
    assert_int_equal(fclose(file), 0);
    assert_true(kib >= 0);
    return kib * 1024;
}

int64_t resident_bytes(void)
{
    return status_bytes("VmRSS:");
}

int64_t take_peak_resident_bytes(void)
{
    int64_t peak = status_bytes("VmHWM:");
    FILE *file = fopen("/proc/self/clear_refs", "w");
    assert_non_null(file);
    assert_true(fputs("5", file) >= 0);
    assert_int_equal(fclose(file), 0);
    return peak;
}

static void set_soft_limit(int resource, rlim_t wanted)
{
    struct rlimit limit;
    assert_int_equal(getrlimit(resource, &limit), 0);
    limit.rlim_cur = MIN(wanted, limit.rlim_max);
    assert_int_equal(setrlimit(resource, &limit), 0);
}

void resources_cap(void)
{
    if (!SANITIZED) set_soft_limit(RLIMIT_AS, (rlim_t)status_bytes("VmSize:") + 256 * MIB);
    set_soft_limit(RLIMIT_CPU, (rlim_t)(clock() / CLOCKS_PER_SEC) + 20);
}

void resources_uncap(void)
{
    set_soft_limit(RLIMIT_AS, RLIM_INFINITY);
    set_soft_limit(RLIMIT_CPU, RLIM_INFINITY);
}

void *ballast_create(size_t bytes)
{
    void *ballast = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    assert_true(ballast != MAP_FAILED);
    return ballast;
}

void ballast_free(void *ballast, size_t bytes)
{
    assert_int_equal(munmap(ballast, bytes), 0);
}

enum { MAX_LINES = 1024 };

static struct {
    int level;
    char text[508];
} lines[MAX_LINES];
static size_t line_count;

/* Once the list is full, its last place holds the latest line. */
static void keep_line(void *context, int level, const char *message)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* ranks may be threads */
    (void)context;
    pthread_mutex_lock(&lock);
    line_count = MIN(line_count + 1, MAX_LINES);
    lines[line_count - 1].level = level;
    (void)snprintf(lines[line_count - 1].text, sizeof lines->text, "%s", message);
    pthread_mutex_unlock(&lock);
}

void logs_capture(void)
{
    line_count = 0;
    ebb_set_log(keep_line, NULL);
}

size_t logs_count(int level, const char *part)
{
    size_t count = 0;
    for (size_t i = 0; i < line_count; i++)
        count += lines[i].level == level && strstr(lines[i].text, part);
    return count;
}

const char *logs_last(int level, const char *part)
{
    for (size_t i = line_count; i-- > 0;)
        if (lines[i].level == level && strstr(lines[i].text, part)) return lines[i].text;
    return "";
}

#include "bench/speed/engine.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Small arrays are not rounded up to a huge page, since a memory limit counts them. */
static size_t mapped_bytes(size_t bytes)
{
    return bytes < HUGE_PAGE / 2 ? bytes + 1 : round_up(bytes, HUGE_PAGE);
}

static status cpu_allocate(size_t bytes, void **memory)
{
    size_t size = mapped_bytes(bytes);
    *memory = NULL;
    char *start =
        mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return FAIL(STATUS_NO_MEMORY, "cannot map %s: %s", size_label((int64_t)size).chars,
                    strerror(errno));
    size_t lead = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
    if (lead) munmap(start, lead);
    (void)madvise(start + lead, size, MADV_HUGEPAGE);
    *memory = memset(start + lead, 0, size);
    return STATUS_OK;
}

static void cpu_release(void *memory, size_t bytes)
{
    if (memory) munmap(memory, mapped_bytes(bytes));
}

static status cpu_copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
    return STATUS_OK;
}

static status cpu_finish(void)
{
    return STATUS_OK;
}

const bench_device cpu_device = {cpu_allocate, cpu_release, cpu_copy, cpu_finish,
                                 dense_baseline_open};

status bench_device_find(const char *name, const bench_device **found)
{
    *found = &cpu_device;
    if (strcmp(name, "cpu") == 0) return STATUS_OK;
    const char *digits = strncmp(name, "cuda:", 5) == 0 ? name + 5 : "";
    size_t length = strlen(digits);
    if (length == 0 || length > 4 || strspn(digits, "0123456789") != length)
        return FAIL(STATUS_INVALID_ARGUMENT, "--device: expected cpu or cuda:N, not '%s'", name);
    return cuda_device_open((int)strtol(digits, NULL, 10), found);
}

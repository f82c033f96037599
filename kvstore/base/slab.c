#include "kvstore/base/slab.h"

#include "kvstore/base/arith.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Older headers lack these madvise values. Older kernels refuse them, which only costs speed. */
enum { ADVICE_POPULATE_WRITE = 23, ADVICE_COLLAPSE = 25 };

static size_t growth_step(size_t bytes)
{
    size_t step = (size_t)getpagesize();
    while (step < HUGE_PAGE && step * 2 <= bytes / 32) step *= 2;
    return step;
}

static size_t rounded(size_t bytes)
{
    return round_up(bytes, growth_step(bytes));
}

static status mapping_failed(size_t bytes)
{
    return FAIL(STATUS_NO_MEMORY, "out of memory: cannot map %zu bytes: %s", bytes,
                strerror(errno));
}

/* Address space that starts on a huge page, or NULL. */
static char *reserve_aligned(size_t bytes)
{
    char *start = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return NULL;
    size_t lead = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
    if (lead) munmap(start, lead);
    munmap(start + lead + bytes, HUGE_PAGE - lead);
    return start + lead;
}

static void protect_tail(const slab *array)
{
    mprotect((char *)array->base + array->committed, array->reserved - array->committed, PROT_NONE);
}

static status move_to_larger_reservation(slab *array, size_t reserved)
{
    char *base = reserve_aligned(reserved);
    if (!base) return mapping_failed(reserved);
    status result = STATUS_OK;
    if (array->base) {
        /* mremap takes a single mapping, so first join the two parts. Advice moves with it. */
        if (mprotect(array->base, array->reserved, PROT_READ | PROT_WRITE) != 0 ||
            mremap(array->base, array->reserved, reserved, MREMAP_MAYMOVE | MREMAP_FIXED, base) ==
                MAP_FAILED)
            result = mapping_failed(reserved);
    } else {
        madvise(base, reserved, MADV_HUGEPAGE);
        madvise(base, reserved, MADV_DONTFORK);
    }
    if (result == STATUS_OK) {
        array->base = base;
        array->reserved = reserved;
    } else {
        munmap(base, reserved);
    }
    protect_tail(array);
    return result;
}

size_t slab_growth(const slab *array, size_t bytes)
{
    return bytes > array->committed ? rounded(bytes) - array->committed : 0;
}

status slab_grow(slab *array, size_t bytes)
{
    size_t added = slab_growth(array, bytes);
    if (!added) return STATUS_OK;
    size_t committed = array->committed + added;
    if (committed > array->reserved)
        TRY(move_to_larger_reservation(array, MAX(2 * committed, 256 * KIB)));

    char *end = (char *)array->base + array->committed;
    if (mprotect(end, added, PROT_READ | PROT_WRITE) != 0) return mapping_failed(added);
    /* Populates the new pages now, so that the next memory reading counts them. */
    madvise(end, added, ADVICE_POPULATE_WRITE);
    size_t begun = array->committed % HUGE_PAGE;
    if (begun && begun + added >= HUGE_PAGE) madvise(end - begun, HUGE_PAGE, ADVICE_COLLAPSE);
    array->committed = committed;
    return STATUS_OK;
}

void slab_trim(slab *array, size_t bytes, bool exactly)
{
    size_t kept = rounded(bytes) + (exactly ? 0 : growth_step(bytes));
    if (kept >= array->committed) return;
    madvise((char *)array->base + kept, array->committed - kept, MADV_DONTNEED);
    array->committed = kept;
    protect_tail(array);
}

void slab_free(slab *array)
{
    if (array->base) munmap(array->base, array->reserved);
    *array = (slab){0};
}

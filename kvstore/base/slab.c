#include "kvstore/base/slab.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/cache_line.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Older headers lack these madvise values. Older kernels refuse them, which only costs speed. */
enum { ADVICE_POPULATE_WRITE = 23, ADVICE_COLLAPSE = 25 };

enum { HEAP_LEAST = 128, HEAP_STEPS = 16, HEAP_MOST = 16 * 1024 };

static size_t growth_step(size_t bytes)
{
    size_t step = (size_t)getpagesize();
    while (step < HUGE_PAGE && step * 2 <= bytes / 32) step *= 2;
    return step;
}

/* Thousands of tables may grow alike, so even on the heap the steps are small. */
static size_t rounded(const slab *array, size_t bytes)
{
    if (array->mapped || bytes > HEAP_MOST) return round_up(MAX(bytes, 1), growth_step(bytes));
    size_t step = HEAP_LEAST;
    while (step * HEAP_STEPS < bytes) step *= 2;
    return round_up(MAX(bytes, 1), step);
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

/* Huge pages only survive a move to an aligned place. That needs spare address space for a moment,
 * and without it any place will do. */
static char *remap(const slab *array, size_t bytes)
{
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer does not see mremap, and takes the next use of the old address for a race. */
    char *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) return copy;
    madvise(copy, bytes, MADV_DONTFORK);
    memcpy(copy, array->base, array->committed);
    munmap(array->base, array->committed);
    return copy;
#endif
    bool aligned = (uintptr_t)array->base % HUGE_PAGE == 0;
    if (bytes < HUGE_PAGE) return mremap(array->base, array->committed, bytes, MREMAP_MAYMOVE);
    char *base = aligned ? mremap(array->base, array->committed, bytes, 0) : MAP_FAILED;
    if (base != MAP_FAILED) return base;
    /* The second half is left free, to grow into. */
    size_t half = round_up(bytes, HUGE_PAGE);
    char *place = reserve_aligned(2 * half);
    if (!place) return mremap(array->base, array->committed, bytes, MREMAP_MAYMOVE);
    munmap(place + bytes, 2 * half - bytes);
    base = mremap(array->base, array->committed, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, place);
    if (base == MAP_FAILED) munmap(place, bytes);
    return base;
}

static status out_of_memory(size_t bytes)
{
    return FAIL(STATUS_NO_MEMORY, "out of memory: cannot grow an array to %zu bytes: %s", bytes,
                strerror(errno));
}

static void move_to(slab *array, void *base, size_t bytes, bool mapped)
{
    if (array->base) memcpy(base, array->base, MIN(array->committed, bytes));
    slab_free(array);
    *array = (slab){base, bytes, mapped};
}

static status resize_on_heap(slab *array, size_t bytes)
{
    void *base = aligned_alloc(CACHE_LINE, bytes);
    if (!base) return out_of_memory(bytes);
    move_to(array, memset(base, 0, bytes), bytes, false);
    return STATUS_OK;
}

/* The advice stays with the mapping as it grows and moves. */
static status map_first_pages(slab *array)
{
    size_t bytes = round_up(HEAP_MOST, (size_t)getpagesize());
    void *base = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED) return out_of_memory(bytes);
    madvise(base, bytes, MADV_HUGEPAGE);
    madvise(base, bytes, MADV_DONTFORK);
    move_to(array, base, bytes, true);
    return STATUS_OK;
}

size_t slab_growth(const slab *array, size_t bytes)
{
    if (bytes <= array->committed) return 0;
    /* The heap keeps the pages of the place that an array leaves. */
    return rounded(array, bytes) - (array->mapped ? array->committed : 0);
}

status slab_grow(slab *array, size_t bytes)
{
    if (bytes <= array->committed) return STATUS_OK;
    bytes = rounded(array, bytes);
    if (!array->mapped && bytes <= HEAP_MOST) return resize_on_heap(array, bytes);
    bool was_empty = !array->committed;
    if (!array->mapped) TRY(map_first_pages(array));
    char *base = remap(array, bytes);
    if (base == MAP_FAILED) {
        status result = out_of_memory(bytes);
        if (was_empty) slab_free(array);
        return result;
    }

    char *end = base + array->committed;
    size_t added = bytes - array->committed, begun = array->committed % HUGE_PAGE;
    /* Populates the new pages now, so that the next memory reading counts them. */
    madvise(end, added, ADVICE_POPULATE_WRITE);
    if (begun && begun + added >= HUGE_PAGE) madvise(end - begun, HUGE_PAGE, ADVICE_COLLAPSE);
    *array = (slab){base, bytes, true};
    return STATUS_OK;
}

void slab_trim(slab *array, size_t bytes, bool exactly)
{
    size_t slack = exactly ? 0 : growth_step(bytes), kept = rounded(array, bytes) + slack;
    size_t on_heap = rounded(&(slab){0}, bytes) + slack;
    /* Half is far enough under HEAP_MOST that an array does not move back and forth. Without memory
     * for the copy, it stays as it is. */
    if (!array->mapped || on_heap <= HEAP_MOST / 2) {
        if (on_heap < array->committed) (void)resize_on_heap(array, on_heap);
    } else if (kept < array->committed &&
               munmap((char *)array->base + kept, array->committed - kept) == 0) {
        array->committed = kept;
    }
}

void slab_free(slab *array)
{
    if (array->mapped)
        munmap(array->base, array->committed);
    else
        free(array->base);
    *array = (slab){0};
}

#include "eviction/code_pages.h"

#include "kvstore/base/arith.h"

#include <link.h>
#include <unistd.h>

/* The bits of a page's entry that say it is present, and a file's. */
#define RESIDENT_FILE_PAGE (UINT64_C(1) << 63 | UINT64_C(1) << 61)

typedef struct page_count {
    int pagemap;
    int64_t pages;
} page_count;

static void count_range(page_count *counted, uint64_t first, uint64_t end)
{
    uint64_t entries[512];
    for (; first < end; first += COUNT_OF(entries)) {
        size_t bytes = MIN(end - first, COUNT_OF(entries)) * sizeof *entries;
        ssize_t got = pread(counted->pagemap, entries, bytes, (off_t)(first * sizeof *entries));
        for (ssize_t i = 0; i < got / (ssize_t)sizeof *entries; i++)
            counted->pages += (entries[i] & RESIDENT_FILE_PAGE) == RESIDENT_FILE_PAGE;
    }
}

static int count_object(struct dl_phdr_info *object, size_t size, void *counted)
{
    (void)size;
    uint64_t page = (uint64_t)getpagesize();
    for (int i = 0; i < object->dlpi_phnum; i++) {
        uint64_t start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
        if (object->dlpi_phdr[i].p_type == PT_LOAD)
            count_range(counted, start / page,
                        divide_up(start + object->dlpi_phdr[i].p_filesz, page));
    }
    return 0;
}

int64_t resident_code_bytes(int pagemap)
{
    page_count counted = {pagemap, 0};
    dl_iterate_phdr(count_object, &counted);
    return counted.pages * getpagesize();
}

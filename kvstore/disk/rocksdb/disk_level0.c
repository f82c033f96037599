#include "kvstore/disk/rocksdb/disk_level0.h"

#include "kvstore/base/arith.h"

#include <string.h>

typedef struct key_view {
    const char *bytes;
    size_t size;
} key_view;

typedef struct file_span {
    key_view first, last;
} file_span;

static bool precedes(key_view left, key_view right)
{
    int order = memcmp(left.bytes, right.bytes, MIN(left.size, right.size));
    return order ? order < 0 : left.size < right.size;
}

static uint32_t list_spans(const rocksdb_livefiles_t *files, file_span *spans)
{
    uint32_t count = 0;
    for (int i = 0; i < rocksdb_livefiles_count(files) && count < LEVEL0_FILE_LIMIT; i++) {
        if (rocksdb_livefiles_level(files, i) != 0) continue;
        file_span *span = &spans[count++];
        span->first.bytes = rocksdb_livefiles_smallestkey(files, i, &span->first.size);
        span->last.bytes = rocksdb_livefiles_largestkey(files, i, &span->last.size);
    }
    return count;
}

/* The depth is greatest where some file starts. */
static uint32_t find_deepest(const file_span *spans, uint32_t count, key_view *deepest)
{
    uint32_t most = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t depth = 0;
        for (const file_span *span = spans; span < spans + count; span++)
            depth +=
                !precedes(spans[i].first, span->first) && !precedes(span->last, spans[i].first);
        if (depth > most) *deepest = spans[i].first;
        most = MAX(most, depth);
    }
    return most;
}

bool level0_tend(level0_watch *watch, rocksdb_t *db)
{
    const rocksdb_livefiles_t *files = rocksdb_livefiles(db);
    file_span spans[LEVEL0_FILE_LIMIT];
    uint32_t count = list_spans(files, spans);
    key_view key = {0};
    uint32_t depth = find_deepest(spans, count, &key);

    /* Asking twice would mark the few files that came meanwhile, for a compaction of their own. */
    if (count < watch->files) watch->asked = false;
    watch->files = count;
    if (depth >= LEVEL0_DEPTH_LIMIT / 2 && !watch->asked) {
        /* At level 0 the range widens to all that overlaps. Below, it marks one file a level. */
        char *error = NULL;
        rocksdb_suggest_compact_range(db, key.bytes, key.size, key.bytes, key.size, &error);
        watch->asked = !error;
        rocksdb_free(error);
    }
    rocksdb_livefiles_destroy(files);
    return depth >= LEVEL0_DEPTH_LIMIT || count >= LEVEL0_FILE_LIMIT;
}

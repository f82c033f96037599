/* The input is a log. It is read plain and gzipped, which must give the same examples or the same
 * refusal, and then sorted. A refusal must name the file. */
#include "bench/logs/clicks.h"
#include "kvstore/row/hash.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct outcome {
    status result;
    uint64_t count;
    uint64_t digest; /* whatever the order */
} outcome;

static status read_examples(click_log *clicks, outcome *seen)
{
    for (double latest = -INFINITY;;) {
        example read;
        bool found;
        TRY(clicks_next(clicks, &read, &found));
        if (!found) return STATUS_OK;
        REQUIRE((read.label == 0 || read.label == 1) && isfinite(read.time));
        REQUIRE(!clicks->options.sort || read.time >= latest);
        latest = read.time;
        uint64_t digest = (uint64_t)read.label;
        for (size_t field = 0; field < clicks->reader.layout.schema.field_count; field++)
            digest = hash_combine(digest, read.ids[field]);
        seen->digest += digest;
        seen->count++;
    }
}

/* `mode` is zlib's: wT writes the bytes as they are. */
static outcome read_log(const uint8_t *data, size_t size, const char *mode, bool sort)
{
    int descriptor = memfd_create("log", 0);
    gzFile file = gzdopen(dup(descriptor), mode);
    REQUIRE(file && gzwrite(file, data, (unsigned)size) == (int)size && gzclose(file) == Z_OK);
    char path[40];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    const char *paths[] = {path};
    click_log clicks = {0};
    outcome seen = {clicks_open(&clicks, paths, 1, &(click_options){NAN, .sort = sort}), 0, 0};
    if (seen.result == STATUS_OK) seen.result = read_examples(&clicks, &seen);
    REQUIRE(seen.result == STATUS_OK || sort || strstr(status_message(), path));
    clicks_close(&clicks);
    close(descriptor);
    return seen;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    outcome plain = read_log(data, size, "wT", false);
    if (size >= 2 && data[0] == 0x1f && data[1] == 0x8b) return 0; /* it was gzip already */
    outcome packed = read_log(data, size, "w1", false);
    REQUIRE(packed.result == plain.result && packed.digest == plain.digest);
    outcome sorted = read_log(data, size, "wT", true);
    if (plain.result == STATUS_OK && sorted.result == STATUS_OK)
        REQUIRE(sorted.count == plain.count && sorted.digest == plain.digest);
    return 0;
}

/* Either manifest is refused by name, or encodes back to the very same bytes. */
#include "kvstore/base/crc32c.h"
#include "kvstore/checkpoint/manifest.h"
#include "tests/fuzz/fuzz.h"

static void check_refusal(status result)
{
    REQUIRE(result == STATUS_CORRUPT || result == STATUS_INCOMPATIBLE);
    REQUIRE(strstr(status_message(), "the-file"));
}

static void decode_both(const uint8_t *bytes, size_t size)
{
    manifest whole;
    shard_manifest shard;
    status results[] = {manifest_decode(bytes, size, "the-file", &whole),
                        shard_manifest_decode(bytes, size, "the-file", &shard)};
    buffer again = {0};
    for (size_t kind = 0; kind < COUNT_OF(results); kind++) {
        size_t length = 0;
        if (results[kind] != STATUS_OK) {
            check_refusal(results[kind]);
            continue;
        }
        /* Only the newest format is ever written. */
        if (bytes[8] < FORMAT_VERSION) continue;
        REQUIRE((kind ? shard_manifest_encode(&shard, &again, &length)
                      : manifest_encode(&whole, &again, &length)) == STATUS_OK);
        REQUIRE(length == size && memcmp(again.data, bytes, size) == 0);
    }
    for (uint32_t i = 0; results[1] == STATUS_OK && i < shard.file_count; i++) {
        REQUIRE(!strchr(shard.files[i].name, '/') && strcmp(shard.files[i].name, "..") != 0);
        REQUIRE(shard_manifest_find(&shard, shard.files[i].name) == &shard.files[i]);
    }
    for (uint32_t i = 0; results[0] == STATUS_OK && i < whole.attached_count; i++)
        REQUIRE(!strchr(whole.attached[i].name, '/') && whole.attached[i].name[0] != '.');
    buffer_free(&again);
    manifest_free(&whole);
    shard_manifest_free(&shard);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    decode_both(data, size);
    uint32_t crc;
    if (size < sizeof crc) return 0;
    /* With the right checksum, or no mutation would get past it. */
    uint8_t *mended = malloc(size);
    REQUIRE(mended);
    crc = crc32c(0, data, size - sizeof crc);
    memcpy(mempcpy(mended, data, size - sizeof crc), &crc, sizeof crc);
    decode_both(mended, size);
    free(mended);
    return 0;
}

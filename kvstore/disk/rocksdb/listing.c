/* The manifest is a log with one version edit, in the encoding that RocksDB took from LevelDB. */
#include "kvstore/disk/rocksdb/listing.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/crc32c.h"
#include "kvstore/base/text.h"
#include "kvstore/disk/rocksdb/key.h"

#include <stdlib.h>

#define MANIFEST_NAME "MANIFEST-000001"

enum { TAG_COMPARATOR = 1, TAG_LOG, TAG_NEXT_FILE, TAG_LAST_SEQUENCE, TAG_NEW_FILE = 100 };
enum { BOTTOM_LEVEL = 6, TYPE_VALUE = 1 };
enum { LOG_BLOCK_BYTES = 32768, LOG_HEADER_BYTES = 7 };
enum { FRAGMENT_FULL = 1, FRAGMENT_FIRST, FRAGMENT_MIDDLE, FRAGMENT_LAST };

static void put_varint(text *out, uint64_t value)
{
    for (; value >= 128; value >>= 7) text_append_bytes(out, &(uint8_t){(uint8_t)value | 128}, 1);
    text_append_bytes(out, &(uint8_t){(uint8_t)value}, 1);
}

static void put_field(text *out, uint64_t tag, uint64_t value)
{
    put_varint(out, tag);
    put_varint(out, value);
}

static void put_key(text *out, uint32_t number, uint64_t page)
{
    uint64_t sequence_and_type = TYPE_VALUE;
    put_varint(out, KEY_BYTES + sizeof sequence_and_type);
    text_append_bytes(out, key_of(number, page).bytes, KEY_BYTES);
    text_append_bytes(out, &sequence_and_type, sizeof sequence_and_type);
}

static void put_edit(text *out, const listed_table *tables, size_t count)
{
    static const char comparator[] = "leveldb.BytewiseComparator";
    put_field(out, TAG_COMPARATOR, strlen(comparator));
    text_append_bytes(out, comparator, strlen(comparator));
    uint64_t next_name = FIRST_TABLE_NAME;
    for (const listed_table *table = tables; table < tables + count; table++) {
        put_field(out, TAG_NEW_FILE, BOTTOM_LEVEL);
        put_field(out, table->name, table->file_bytes);
        put_key(out, table->number, 0);
        put_key(out, table->number, table->last_page);
        put_field(out, 0, 0); /* its lowest and highest sequence numbers */
        next_name = MAX(next_name, table->name + 1);
    }
    put_field(out, TAG_LOG, 0);
    put_field(out, TAG_NEXT_FILE, next_name);
    put_field(out, TAG_LAST_SEQUENCE, 0);
}

/* A record is cut into fragments, one to a block. */
static void put_record(text *out, const char *record, size_t size)
{
    for (size_t done = 0; done < size;) {
        uint16_t length = (uint16_t)MIN(size - done, LOG_BLOCK_BYTES - LOG_HEADER_BYTES);
        uint8_t type = done + length == size ? (done ? FRAGMENT_LAST : FRAGMENT_FULL)
                                             : (done ? FRAGMENT_MIDDLE : FRAGMENT_FIRST);
        uint32_t crc = crc32c(crc32c(0, &type, 1), record + done, length);
        uint32_t masked = (crc >> 15 | crc << 17) + 0xa282ead8;
        text_append_bytes(out, &masked, sizeof masked);
        text_append_bytes(out, &length, sizeof length);
        text_append_bytes(out, &type, sizeof type);
        text_append_bytes(out, record + done, length);
        done += length;
    }
}

static int compare_numbers(const void *a, const void *b)
{
    uint32_t left = ((const listed_table *)a)->number, right = ((const listed_table *)b)->number;
    return (left > right) - (left < right);
}

static status write_named(const char *folder, const char *name, const void *bytes, size_t size,
                          stored_file *added)
{
    file_path path;
    TRY(path_format(&path, "%s/%s", folder, name));
    if (added) digest_add(&added->digest, bytes, size);
    if (added) TRY(alloc_string(&added->name, name));
    return file_write(path.chars, bytes, size);
}

status listing_write(const char *folder, listed_table *tables, size_t count, stored_file *added)
{
    static const char current[] = MANIFEST_NAME "\n";
    text edit = {0}, log = {0};
    qsort(tables, count, sizeof *tables, compare_numbers);
    put_edit(&edit, tables, count);
    put_record(&log, edit.bytes.data, edit.length);
    status result = edit.result != STATUS_OK ? edit.result : log.result;
    if (result == STATUS_OK)
        result = write_named(folder, MANIFEST_NAME, log.bytes.data, log.length, added);
    buffer_free(&edit.bytes);
    buffer_free(&log.bytes);
    TRY(result);
    return write_named(folder, "CURRENT", current, strlen(current), added ? added + 1 : NULL);
}

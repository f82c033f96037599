#include "kvstore/disk/rocksdb/table_file.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/descriptors.h"
#include "kvstore/base/read_ring.h"
#include "kvstore/disk/rocksdb/instance.h"
#include "kvstore/disk/rocksdb/key.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { COPY_BYTES = 256 * 1024, WRITE_OUT_BYTES = 8 * COPY_BYTES };

/* RocksDB's writer evicts its file from the page cache, though new spills are read the most. So it
 * writes to a file in memory, which is checksummed and moved to the real one as it grows. */
struct table_writer {
    file_path path;
    rocksdb_options_t *options;
    rocksdb_envoptions_t *file_options;
    rocksdb_sstfilewriter_t *table;
    int memory, file;
    file_digest moved; /* from `memory` to `file` */
    uint32_t number;
    uint64_t pages;
    size_t filled, in_transit;
    char page[PAGE_BYTES], transit[COPY_BYTES];
};

status table_writer_open(const char *path, uint32_t number, table_writer **opened)
{
    TRY(ALLOC(*opened, 1));
    table_writer *self = *opened;
    self->number = number;
    self->memory = self->file = NO_DESCRIPTOR;
    TRY(path_format(&self->path, "%s", path));
    self->file = descriptor_open(path, O_WRONLY | O_CREAT | O_EXCL);
    if (self->file < 0) return file_error("create", path);
    self->memory = memfd_create("ebbkv-spill", MFD_CLOEXEC);
    if (self->memory < 0) return file_error("create a buffer for", path);

    file_path draft;
    TRY(path_format(&draft, "/proc/self/fd/%d", self->memory));
    self->options = instance_file_options();
    self->file_options = rocksdb_envoptions_create();
    self->table = rocksdb_sstfilewriter_create(self->file_options, self->options);
    char *error = NULL;
    rocksdb_sstfilewriter_open(self->table, draft.chars, &error);
    return instance_outcome(path, "write", error);
}

/* Writes whole, aligned pieces, for which the kernel uses large folios. Those are cheaper to read.
 */
static status move_to_file(table_writer *self, bool to_the_end)
{
    for (;;) {
        ssize_t count =
            pread(self->memory, self->transit + self->in_transit, COPY_BYTES - self->in_transit,
                  (off_t)(self->moved.size + self->in_transit));
        if (count < 0) return file_error("read the buffer for", self->path.chars);
        self->in_transit += (size_t)count;
        bool whole = self->in_transit == COPY_BYTES;
        if (!whole && !to_the_end) return STATUS_OK;
        TRY(file_append(self->file, self->path.chars, self->transit, self->in_transit));
        digest_add(&self->moved, self->transit, self->in_transit);
        if (!whole) return STATUS_OK;
        off_t end = (off_t)self->moved.size;
        self->in_transit = 0;
        /* Both are hints: to free the copy, and to start the writing that the sync waits for. */
        (void)fallocate(self->memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, end);
        if (end % WRITE_OUT_BYTES == 0)
            (void)sync_file_range(self->file, 0, end, SYNC_FILE_RANGE_WRITE);
    }
}

static status put_page(table_writer *self)
{
    char *error = NULL;
    disk_key key = key_of(self->number, self->pages++);
    rocksdb_sstfilewriter_put(self->table, key.bytes, KEY_BYTES, self->page, self->filled, &error);
    self->filled = 0;
    TRY(instance_outcome(self->path.chars, "write", error));
    return move_to_file(self, false);
}

status table_writer_append(table_writer *self, const void *bytes, size_t count)
{
    for (size_t done = 0; done < count;) {
        if (self->filled == PAGE_BYTES) TRY(put_page(self));
        size_t part = MIN(count - done, PAGE_BYTES - self->filled);
        memcpy(self->page + self->filled, (const char *)bytes + done, part);
        self->filled += part;
        done += part;
    }
    return STATUS_OK;
}

status table_writer_finish(table_writer *self, const char *path, file_digest *digest)
{
    TRY(put_page(self));
    char *error = NULL;
    rocksdb_sstfilewriter_finish(self->table, &error);
    TRY(instance_outcome(self->path.chars, "write", error));
    TRY(move_to_file(self, true));
    /* Some file systems report a failed write only here, and the rows are about to leave memory. */
    if (fdatasync(self->file) != 0) return file_error("sync", self->path.chars);
    TRY(file_rename(self->path.chars, path));
    descriptor_close(self->file);
    self->file = NO_DESCRIPTOR;
    *digest = self->moved;
    return STATUS_OK;
}

void table_writer_free(table_writer *self)
{
    if (!self) return;
    if (self->table) {
        rocksdb_sstfilewriter_destroy(self->table);
        rocksdb_envoptions_destroy(self->file_options);
        rocksdb_options_destroy(self->options);
    }
    if (self->memory != NO_DESCRIPTOR) close(self->memory);
    if (self->file != NO_DESCRIPTOR) unlink(self->path.chars);
    descriptor_close(self->file);
    free(self);
}

/* ---- Reading ---- */

/* The lengths of the shared key, of the rest and of the page, as varints; then the key and its
 * sequence number. */
static size_t header_bytes(size_t page_bytes)
{
    size_t page_length = page_bytes < 1 << 7 ? 1 : page_bytes < 1 << 14 ? 2 : 3;
    return 2 + page_length + KEY_BYTES + 8;
}

/* A restart point, their count, the compression type and the checksum. */
enum { TRAILER_BYTES = 4 + 4 + 1 + 4 };

static bool read_at_least(int file, void *out, size_t least, size_t most, uint64_t at)
{
    for (size_t done = 0; done < least;) {
        ssize_t count = pread(file, (char *)out + done, most - done, (off_t)(at + done));
        if (count == 0) errno = ENODATA;
        if (count <= 0 && errno != EINTR) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

static bool read_sectors(int file, void *out, size_t count, uint64_t at)
{
    _Alignas(SECTOR) char sectors[PAGE_BYTES + SECTOR];
    size_t lead = at % SECTOR;
    if (!read_at_least(file, sectors, lead + count, round_up(lead + count, SECTOR), at - lead))
        return false;
    memcpy(out, sectors + lead, count);
    return true;
}

bool table_file_read(int file, bool direct, void *out, size_t count, uint64_t at)
{
    return direct ? read_sectors(file, out, count, at) : read_at_least(file, out, count, count, at);
}

static uint64_t page_start(uint64_t page)
{
    return page * (header_bytes(PAGE_BYTES) + PAGE_BYTES + TRAILER_BYTES);
}

uint64_t table_file_place(uint64_t page, size_t page_bytes, size_t offset)
{
    return page_start(page) + header_bytes(page_bytes) + offset;
}

bool table_file_find_page(int file, bool direct, uint32_t number, uint64_t page, size_t *page_bytes)
{
    uint8_t header[2 + 3 + KEY_BYTES];
    *page_bytes = 0;
    if (!table_file_read(file, direct, header, sizeof header, page_start(page)))
        return errno == ENODATA;
    size_t size = 0, at = 2;
    do size |= (size_t)(header[at] & 127) << 7 * (at - 2);
    while (header[at++] & 128 && at < 5);
    if (header[0] == 0 && header[1] == KEY_BYTES + 8 && size <= PAGE_BYTES &&
        at + KEY_BYTES + 8 == header_bytes(size) &&
        memcmp(header + at, key_of(number, page).bytes, KEY_BYTES) == 0)
        *page_bytes = size;
    return true;
}

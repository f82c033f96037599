#include "kvstore/disk/rocksdb/table_file.h"

#include "kvstore/base/arith.h"
#include "kvstore/disk/rocksdb/instance.h"
#include "kvstore/disk/rocksdb/key.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { COPY_BYTES = 256 * 1024, WRITE_OUT_BYTES = 8 * COPY_BYTES, SECTOR = 4096, NO_FILE = -1 };

/* RocksDB's writer evicts its file from the page cache, though new spills are read the most. So it
 * writes to a file in memory, which is moved to the real one as it grows. Being cached also spares
 * ingestion a read of the last block, whose failure RocksDB 7.8 would not survive. */
struct table_writer {
    file_path path;
    rocksdb_options_t *options;
    rocksdb_envoptions_t *file_options;
    rocksdb_sstfilewriter_t *table;
    int memory, file;
    off_t moved; /* bytes, from `memory` to `file` */
    uint32_t blob_number;
    uint64_t pages;
    size_t filled, in_transit;
    char page[PAGE_BYTES], transit[COPY_BYTES];
};

status table_writer_open(const char *path, uint32_t blob_number, table_writer **opened)
{
    TRY(ALLOC(*opened, 1));
    table_writer *self = *opened;
    self->blob_number = blob_number;
    self->memory = self->file = NO_FILE;
    TRY(path_format(&self->path, "%s", path));
    /* One that is left over may be a link to a live file, which writing would damage. */
    TRY(folder_remove(path));
    self->file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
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

/* In whole, aligned pieces, for which the kernel uses large folios. That makes reads cheaper too.
 */
static status move_to_file(table_writer *self, bool to_the_end)
{
    for (;;) {
        ssize_t count = pread(self->memory, self->transit + self->in_transit,
                              COPY_BYTES - self->in_transit, self->moved + (off_t)self->in_transit);
        if (count < 0) return file_error("read the buffer for", self->path.chars);
        self->in_transit += (size_t)count;
        bool whole = self->in_transit == COPY_BYTES;
        if (!whole && !to_the_end) return STATUS_OK;
        TRY(file_append(self->file, self->path.chars, self->transit, self->in_transit));
        if (!whole) return STATUS_OK;
        self->moved += COPY_BYTES;
        self->in_transit = 0;
        /* Both are hints: to free the copy, and to start the writing that ingestion waits for. */
        (void)fallocate(self->memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, self->moved);
        if (self->moved % WRITE_OUT_BYTES == 0)
            (void)sync_file_range(self->file, 0, self->moved, SYNC_FILE_RANGE_WRITE);
    }
}

static status put_page(table_writer *self)
{
    char *error = NULL;
    disk_key key = key_of(self->blob_number, self->pages++);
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

status table_writer_finish(table_writer *self)
{
    TRY(put_page(self));
    char *error = NULL;
    rocksdb_sstfilewriter_finish(self->table, &error);
    TRY(instance_outcome(self->path.chars, "write", error));
    TRY(move_to_file(self, true));
    return fdatasync(self->file) == 0 ? STATUS_OK : file_error("sync", self->path.chars);
}

void table_writer_free(table_writer *self)
{
    if (!self) return;
    if (self->table) {
        rocksdb_sstfilewriter_destroy(self->table);
        rocksdb_envoptions_destroy(self->file_options);
        rocksdb_options_destroy(self->options);
    }
    if (self->memory != NO_FILE) close(self->memory);
    if (self->file != NO_FILE) {
        close(self->file);
        unlink(self->path.chars);
    }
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

bool table_file_read(int file, bool direct, uint64_t page, size_t page_bytes, size_t offset,
                     size_t count, void *out)
{
    uint64_t at = page * (header_bytes(PAGE_BYTES) + PAGE_BYTES + TRAILER_BYTES) +
                  header_bytes(page_bytes) + offset;
    return direct ? read_sectors(file, out, count, at) : read_at_least(file, out, count, count, at);
}

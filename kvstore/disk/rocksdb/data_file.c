#include "kvstore/disk/rocksdb/data_file.h"

#include "kvstore/base/descriptors.h"
#include "kvstore/base/threads.h"
#include "kvstore/disk/rocksdb/instance.h"
#include "kvstore/disk/rocksdb/key.h"
#include "kvstore/disk/rocksdb/listing.h"
#include "kvstore/disk/rocksdb/table_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TABLE_NAME "%06" PRIu64 ".sst"
#define TABLE_PATH "%s/" TABLE_NAME

enum { FEW_OPEN_FILES = 24 };

struct file_store {
    file_path folder;
    bool readonly, fast_reads;
    _Atomic uint64_t next_name;
    _Atomic uint64_t written_bytes, shared_bytes;
    atomic_bool has_garbage;

    pthread_rwlock_t api_lock; /* taken alone to open `api`, and before `lock` */
    instance api;
    instance_options api_options;
    long api_descriptors;

    pthread_mutex_t lock; /* guards the rest */
    buffer files;         /* of pointers. During an adoption, by number */
    size_t count;
};

struct data_writer {
    data_file *made;
    table_writer *table;
};

static data_file **files_of(const file_store *store)
{
    return store->files.data;
}

static status path_of(const data_file *self, file_path *path)
{
    return path_format(path, TABLE_PATH, self->store->folder.chars, self->name);
}

static bool is_fast(const data_file *self)
{
    return self->plain && self->store->fast_reads;
}

static uint64_t last_page_of(const data_file *self)
{
    return (self->bytes - 1) / PAGE_BYTES;
}

static size_t page_bytes(const data_file *self, uint64_t page)
{
    return MIN(self->bytes - page * PAGE_BYTES, PAGE_BYTES);
}

status data_file_damaged(data_file *self, const char *what)
{
    self->damaged = true;
    return FAIL(STATUS_CORRUPT, TABLE_PATH " is damaged: %s", self->store->folder.chars, self->name,
                what);
}

/* ---- Reading through RocksDB's API ---- */

static listed_table listed(const data_file *self)
{
    return (listed_table){self->name, self->digest.size, self->number, last_page_of(self)};
}

/* A trainer's folder is no database until a read needs one. Directories all have the same number,
 * so only one that is `wanted` is listed. Call it with both locks. */
static status list_for_api(file_store *store, const data_file *wanted)
{
    listed_table *tables;
    size_t count = 0;
    TRY(ALLOC(tables, store->count));
    for (size_t i = 0; i < store->count; i++) {
        data_file *file = files_of(store)[i];
        file->is_listed = file == wanted || (file->references && file->number != DIRECTORY_NUMBER);
        if (file->is_listed) tables[count++] = listed(file);
    }
    status result = listing_write(store->folder.chars, tables, count, NULL);
    free(tables);
    return result;
}

static void close_api(file_store *store)
{
    instance_close(&store->api);
    descriptors_reserve(-store->api_descriptors);
    store->api_descriptors = 0;
}

static bool api_has(const data_file *file)
{
    return file->store->api.rocks && (file->store->readonly || file->is_listed);
}

static status open_api(data_file *wanted)
{
    file_store *store = wanted->store;
    if (api_has(wanted)) return STATUS_OK;
    close_api(store);
    pthread_mutex_lock(&store->lock);
    status result = store->readonly ? STATUS_OK : list_for_api(store, wanted);
    bool keeps_all = store->readonly && (long)store->count <= descriptors_spare();
    store->api_options.open_files = keeps_all ? ALL_FILES : FEW_OPEN_FILES;
    if (result == STATUS_OK)
        result = instance_open(store->folder.chars, &store->api_options, &store->api);
    store->api_descriptors = keeps_all ? (long)store->count : FEW_OPEN_FILES;
    descriptors_reserve(store->api_descriptors);
    pthread_mutex_unlock(&store->lock);
    return result;
}

/* Takes api_lock to read, unless it fails. */
static status enter_api(data_file *wanted)
{
    for (pthread_rwlock_t *lock = &wanted->store->api_lock;;) {
        pthread_rwlock_rdlock(lock);
        if (api_has(wanted)) return STATUS_OK;
        pthread_rwlock_unlock(lock);
        pthread_rwlock_wrlock(lock);
        status result = open_api(wanted);
        pthread_rwlock_unlock(lock);
        TRY(result);
    }
}

/* Copies as much of [offset, offset + count) as the page has, and gives the page's size. */
static status get_page(data_file *self, uint64_t page, size_t offset, size_t count, void *out,
                       size_t *size)
{
    file_store *store = self->store;
    char *error = NULL;
    *size = 0;
    TRY(enter_api(self));
    /* A page that a scan reads whole is rarely wanted again. */
    const rocksdb_readoptions_t *reads =
        count == PAGE_BYTES ? store->api.uncached_reads : store->api.reads;
    rocksdb_pinnableslice_t *value = rocksdb_get_pinned(
        store->api.rocks, reads, key_of(self->number, page).bytes, KEY_BYTES, &error);
    if (value) {
        const char *bytes = rocksdb_pinnableslice_value(value, size);
        if (count && offset < *size) memcpy(out, bytes + offset, MIN(count, *size - offset));
        rocksdb_pinnableslice_destroy(value);
    }
    pthread_rwlock_unlock(&store->api_lock);
    status result = instance_outcome(store->folder.chars, "read", error);
    return result == STATUS_CORRUPT ? data_file_damaged(self, status_message()) : result;
}

static status read_slowly(data_file *self, uint64_t page, size_t offset, size_t count, void *out)
{
    size_t size;
    TRY(get_page(self, page, offset, count, out, &size));
    if (size == page_bytes(self, page)) return STATUS_OK;
    return data_file_damaged(self, "a page is missing, or has the wrong size");
}

/* ---- Reading with pread ---- */

static int open_file(const data_file *self)
{
    file_path path;
    if (path_of(self, &path) != STATUS_OK) return NO_DESCRIPTOR;
    return descriptor_open(path.chars,
                           O_RDONLY | (self->store->api_options.direct_reads ? O_DIRECT : 0));
}

static status cannot_read(data_file *self)
{
    if (errno == ENODATA) return data_file_damaged(self, "it is cut short");
    if (errno == ENOENT) return data_file_damaged(self, "it is missing");
    return FAIL(STATUS_IO_ERROR, "cannot read " TABLE_PATH "%s: %s", self->store->folder.chars,
                self->name, self->store->api_options.direct_reads ? " with direct reads" : "",
                strerror(errno));
}

static int borrow_descriptor(const data_file *self)
{
    return self->descriptor != NO_DESCRIPTOR ? self->descriptor : open_file(self);
}

static status return_descriptor(data_file *self, int descriptor, bool succeeded)
{
    status result = succeeded ? STATUS_OK : cannot_read(self);
    if (descriptor != self->descriptor) descriptor_close(descriptor);
    return result;
}

static status read_fast(data_file *self, uint64_t at, size_t count, void *out, read_ring *ring)
{
    bool direct = self->store->api_options.direct_reads;
    if (ring && self->descriptor != NO_DESCRIPTOR &&
        ring_queue(ring, self->descriptor, direct, out, count, at))
        return STATUS_OK;
    int file = borrow_descriptor(self);
    return return_descriptor(self, file,
                             file >= 0 && table_file_read(file, direct, out, count, at));
}

status data_file_read(data_file *self, uint64_t offset, size_t count, void *out)
{
    return data_file_queue_read(self, offset, count, out, NULL);
}

status data_file_queue_read(data_file *self, uint64_t offset, size_t count, void *out,
                            read_ring *ring)
{
    ASSERT(self->references);
    if (offset > self->bytes || count > self->bytes - offset)
        return data_file_damaged(self, "it is shorter than its contents");
    for (size_t done = 0; done < count;) {
        uint64_t page = (offset + done) / PAGE_BYTES;
        size_t start = (offset + done) % PAGE_BYTES, part = MIN(count - done, PAGE_BYTES - start);
        uint64_t at = table_file_place(page, page_bytes(self, page), start);
        TRY(is_fast(self) ? read_fast(self, at, part, (char *)out + done, ring)
                          : read_slowly(self, page, start, part, (char *)out + done));
        done += part;
    }
    return STATUS_OK;
}

status data_file_verify(data_file *self)
{
    file_path path;
    file_digest found;
    TRY(path_of(self, &path));
    TRY(file_measure(path.chars, &found));
    if (digests_match(found, self->digest)) return STATUS_OK;
    return data_file_damaged(self, "its checksum does not match");
}

/* ---- The list of files ---- */

static status keep_open(data_file *self)
{
    if (descriptors_spare() <= 0) return STATUS_OK;
    self->descriptor = open_file(self);
    /* A file that is missing fails only the reads that need it. */
    if (self->descriptor < 0) return errno == ENOENT ? STATUS_OK : cannot_read(self);
    /* Both only save time. O_NOATIME needs the file's owner. */
    (void)fcntl(self->descriptor, F_SETFL, fcntl(self->descriptor, F_GETFL) | O_NOATIME);
    (void)posix_fadvise(self->descriptor, 0, 0, POSIX_FADV_RANDOM);
    return STATUS_OK;
}

/* Gives the last page's size if the layout is plain, and otherwise 0. */
static status probe(data_file *self, size_t *last_bytes)
{
    int file = borrow_descriptor(self);
    bool direct = self->store->api_options.direct_reads;
    TRY(return_descriptor(self, file,
                          file >= 0 && table_file_find_page(file, direct, self->number,
                                                            last_page_of(self), last_bytes)));
    self->plain = *last_bytes != 0;
    return STATUS_OK;
}

/* The store takes `file` over, unless this fails. */
static status enlist(data_file *file)
{
    file_store *store = file->store;
    pthread_mutex_lock(&store->lock);
    status result = buffer_extend(&store->files, (store->count + 1) * sizeof(data_file *));
    if (result == STATUS_OK) files_of(store)[store->count++] = file;
    pthread_mutex_unlock(&store->lock);
    return result;
}

data_file *data_file_retain(data_file *self)
{
    ASSERT(self->references);
    self->references++;
    return self;
}

/* Deleting a large file takes long, and the caller may be in a step. So a sweep does that. */
void data_file_release(data_file *self)
{
    if (!self) return;
    file_store *store = self->store;
    ASSERT(self->references);
    if (!--self->references) store->has_garbage = true;
}

static data_file *take_garbage(file_store *store, size_t *place)
{
    pthread_mutex_lock(&store->lock);
    data_file **files = files_of(store), *found = NULL;
    while (*place < store->count && files[*place]->references) ++*place;
    if (*place < store->count) {
        found = files[*place];
        files[*place] = files[--store->count];
    }
    pthread_mutex_unlock(&store->lock);
    return found;
}

static status delete_file(const data_file *self)
{
    file_path path;
    TRY(path_of(self, &path));
    return unlink(path.chars) == 0 || errno == ENOENT ? STATUS_OK
                                                      : file_error("remove", path.chars);
}

/* A file that cannot be deleted stays until its scratch folder goes. */
status files_sweep(file_store *store)
{
    if (!atomic_exchange(&store->has_garbage, false)) return STATUS_OK;
    status result = STATUS_OK;
    size_t place = 0;
    for (data_file *gone; (gone = take_garbage(store, &place)); free(gone)) {
        status deleted = store->readonly ? STATUS_OK : delete_file(gone);
        if (deleted != STATUS_OK) result = deleted;
        descriptor_close(gone->descriptor);
        store->shared_bytes -= gone->shared ? gone->digest.size : 0;
    }
    return result;
}

status files_create(const char *folder, const disk_settings *settings, bool readonly,
                    file_store **created)
{
    file_path name;
    TRY(path_format(&name, "%s", folder));
    TRY(ALLOC(*created, 1));
    file_store *store = *created;
    const char *fast = getenv("EBBKV_FAST_READS");
    *store = (file_store){name, readonly, !fast || strcmp(fast, "0") != 0, FIRST_TABLE_NAME,
                          .api_options = {.cache_bytes = api_cache_share(settings->budget),
                                          .direct_reads = settings->direct_reads}};
    shared_lock_init(&store->api_lock);
    pthread_mutex_init(&store->lock, NULL);
    return STATUS_OK;
}

void files_close(file_store *store)
{
    if (!store) return;
    for (size_t i = 0; i < store->count; i++) {
        ASSERT(!files_of(store)[i]->references);
        descriptor_close(files_of(store)[i]->descriptor);
        free(files_of(store)[i]);
    }
    buffer_free(&store->files);
    close_api(store);
    pthread_rwlock_destroy(&store->api_lock);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

bool files_are_open(file_store *store)
{
    bool all = true;
    pthread_mutex_lock(&store->lock);
    for (size_t i = 0; i < store->count; i++) {
        const data_file *file = files_of(store)[i];
        all &= is_fast(file) ? file->descriptor != NO_DESCRIPTOR
                             : store->api.rocks && store->api_options.open_files == ALL_FILES;
    }
    pthread_mutex_unlock(&store->lock);
    return all;
}

void files_measure(file_store *store, disk_usage *usage)
{
    usage->shared_bytes += store->shared_bytes;
    usage->written_bytes += store->written_bytes;
    pthread_rwlock_rdlock(&store->api_lock);
    usage->reads_slowly |= store->api.rocks != NULL;
    if (store->api.rocks)
        usage->memory_bytes += rocksdb_cache_get_usage(store->api.cache) +
                               (uint64_t)store->api_descriptors * OPEN_FILE_BYTES;
    pthread_rwlock_unlock(&store->api_lock);
}

/* ---- Adopting a checkpoint's files. No other thread has the store yet ---- */

static int compare_names(const void *a, const void *b)
{
    uint64_t left = (*(data_file *const *)a)->name, right = (*(data_file *const *)b)->name;
    return (left > right) - (left < right);
}

static int compare_numbers(const void *a, const void *b)
{
    uint32_t left = (*(data_file *const *)a)->number, right = (*(data_file *const *)b)->number;
    return (left > right) - (left < right);
}

static data_file *search(const file_store *store, const data_file *wanted,
                         int (*compare)(const void *, const void *))
{
    data_file **found =
        store->count ? bsearch(&wanted, files_of(store), store->count, sizeof wanted, compare)
                     : NULL;
    return found ? *found : NULL;
}

/* Sets the file's number, and its size as if the last page were full. */
static status take_keys(file_store *store, const rocksdb_livefiles_t *files, int index)
{
    const char *name = rocksdb_livefiles_name(files, index);
    data_file *file = search(
        store, &(data_file){.name = strtoull(name + strspn(name, "/"), NULL, 10)}, compare_names);
    if (!file) return STATUS_OK;
    size_t size;
    uint64_t last_page;
    const char *last = rocksdb_livefiles_largestkey(files, index, &size);
    if (!parse_key(last, size, &file->number, &last_page) ||
        last_page > file->digest.size / PAGE_BYTES)
        return data_file_damaged(file, "its keys are not those of a data file");
    file->bytes = (last_page + 1) * PAGE_BYTES;
    return STATUS_OK;
}

/* Format 2 does not record what its table files hold, so RocksDB is asked. */
static status survey_format2(file_store *store)
{
    instance database = {0};
    qsort(files_of(store), store->count, sizeof(data_file *), compare_names);
    status result = instance_open(store->folder.chars,
                                  &(instance_options){.open_files = FEW_OPEN_FILES}, &database);
    const rocksdb_livefiles_t *files = database.rocks ? rocksdb_livefiles(database.rocks) : NULL;
    for (int i = 0; result == STATUS_OK && i < rocksdb_livefiles_count(files); i++)
        result = take_keys(store, files, i);
    if (files) rocksdb_livefiles_destroy(files);
    instance_close(&database);
    TRY(result);
    for (size_t i = 0, last_bytes; i < store->count; i++) {
        data_file *file = files_of(store)[i];
        if (!file->bytes) return data_file_damaged(file, "its database does not list it");
        TRY(probe(file, &last_bytes));
        if (!last_bytes) TRY(get_page(file, last_page_of(file), 0, 0, NULL, &last_bytes));
        if (!last_bytes || last_bytes > PAGE_BYTES)
            return data_file_damaged(file, "its last page is missing, or has the wrong size");
        file->bytes -= PAGE_BYTES - last_bytes;
    }
    return STATUS_OK;
}

status files_adopt(file_store *store, const stored_shard *stored)
{
    for (const stored_file *each = stored->files; each < stored->files + stored->file_count;
         each++) {
        if (!is_table_file(each->name)) continue;
        data_file *file;
        TRY(ALLOC(file, 1));
        *file = (data_file){
            store,       strtoull(each->name, NULL, 10), each->number,   each->bytes, each->digest,
            each->plain, .descriptor = NO_DESCRIPTOR,    .references = 1};
        status result = enlist(file);
        if (result != STATUS_OK) free(file);
        TRY(result);
        TRY(keep_open(file));
    }
    if (!store->count) return STATUS_OK;
    if (stored->format == 2) TRY(survey_format2(store));
    qsort(files_of(store), store->count, sizeof(data_file *), compare_numbers);
    for (size_t i = 0; i < store->count; i++) {
        data_file *file = files_of(store)[i];
        store->next_name = MAX(store->next_name, MAX(file->name, file->number) + 1);
        /* Now, while the checkpoint cannot be pruned. */
        if (store->readonly && !is_fast(file)) TRY(open_api(file));
        file_path path;
        struct stat info;
        TRY(path_of(file, &path));
        if (!store->readonly && stat(path.chars, &info) == 0 && info.st_nlink > 1)
            data_file_mark_shared(file);
    }
    return STATUS_OK;
}

status files_find(file_store *store, uint32_t number, data_file **found)
{
    *found = search(store, &(data_file){.number = number}, compare_numbers);
    if (!*found)
        return FAIL(STATUS_CORRUPT, "%s is damaged: data file %u is missing", store->folder.chars,
                    number);
    data_file_retain(*found);
    return STATUS_OK;
}

void files_end_adoption(file_store *store)
{
    for (size_t i = 0; i < store->count; i++) data_file_release(files_of(store)[i]);
}

bool data_files_match(const data_file *one, const data_file *other)
{
    return one->name == other->name && digests_match(one->digest, other->digest);
}

/* ---- Writing ---- */

static status open_draft(data_writer *self)
{
    const char *folder = self->made->store->folder.chars;
    file_path draft;
    TRY(path_format(&draft, TABLE_PATH ".incoming", folder, self->made->name));
    if (access(folder, F_OK) != 0) {
        TRY(folder_create(folder));
        /* The private folder above it may have been deleted too. */
        if (chmod(folder, 0700) != 0 && errno != EPERM && errno != ENOTSUP && errno != ENOSYS)
            return file_error("protect", folder);
    }
    return table_writer_open(draft.chars, self->made->number, &self->table);
}

status data_writer_begin(file_store *store, bool is_directory, data_writer **writer)
{
    ASSERT(!store->readonly);
    *writer = NULL;
    TRY(ALLOC(*writer, 1));
    TRY(ALLOC((*writer)->made, 1));
    uint64_t name = store->next_name++;
    *(*writer)->made = (data_file){store, name, is_directory ? DIRECTORY_NUMBER : (uint32_t)name,
                                   .descriptor = NO_DESCRIPTOR, .references = 1};
    return open_draft(*writer);
}

status data_writer_append(data_writer *writer, const void *bytes, size_t count)
{
    writer->made->bytes += count;
    return table_writer_append(writer->table, bytes, count);
}

static status finish(data_writer *writer, data_file **written)
{
    data_file *file = writer->made;
    file_path path;
    size_t last_bytes;
    TRY(path_of(file, &path));
    TRY(table_writer_finish(writer->table, path.chars, &file->digest));
    status result = enlist(file);
    if (result != STATUS_OK) unlink(path.chars);
    TRY(result);
    writer->made = NULL;
    file->store->written_bytes += file->digest.size;
    result = keep_open(file);
    if (result == STATUS_OK) result = probe(file, &last_bytes);
    if (file->store->api_options.direct_reads && file->descriptor != NO_DESCRIPTOR)
        (void)posix_fadvise(file->descriptor, 0, 0, POSIX_FADV_DONTNEED);
    if (result == STATUS_OK)
        *written = file;
    else
        data_file_release(file);
    return result;
}

status data_writer_end(data_writer *writer, status so_far, data_file **written)
{
    if (!writer) return so_far;
    status result = so_far == STATUS_OK ? finish(writer, written) : so_far;
    table_writer_free(writer->table);
    free(writer->made);
    free(writer);
    return result;
}

/* ---- Checkpoints ---- */

status data_file_describe(const data_file *self, stored_file *stored)
{
    char name[32];
    (void)snprintf(name, sizeof name, TABLE_NAME, self->name);
    *stored = (stored_file){NULL, self->digest, self->bytes, self->number, .plain = self->plain};
    return alloc_string(&stored->name, name);
}

bool data_file_link(data_file *self, const char *path)
{
    file_path own;
    return path_of(self, &own) == STATUS_OK && link(own.chars, path) == 0;
}

status data_file_copy(data_file *self, const char *path)
{
    file_path own;
    TRY(path_of(self, &own));
    return self->descriptor == NO_DESCRIPTOR ? file_copy(own.chars, path)
                                             : file_copy_open(self->descriptor, own.chars, path);
}

void data_file_mark_shared(data_file *self)
{
    if (!atomic_exchange(&self->shared, true)) self->store->shared_bytes += self->digest.size;
}

status files_write_database(data_file *const *files, size_t count, const char *folder,
                            stored_file added[LISTING_FILES])
{
    listed_table *tables;
    TRY(ALLOC(tables, count));
    for (size_t i = 0; i < count; i++) tables[i] = listed(files[i]);
    status result = listing_write(folder, tables, count, added);
    free(tables);
    return result;
}

bool is_table_file(const char *name)
{
    const char *extension = strrchr(name, '.');
    return extension && strcmp(extension, ".sst") == 0;
}

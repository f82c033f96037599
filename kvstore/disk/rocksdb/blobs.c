#include "kvstore/disk/rocksdb/blobs.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/threads.h"
#include "kvstore/disk/rocksdb/copy.h"
#include "kvstore/disk/rocksdb/key.h"
#include "kvstore/disk/rocksdb/table_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define TABLE_NAME "%06" PRIu64 ".sst"
#define TABLE_FILE "%s/" TABLE_NAME

enum { NO_FILE = -1, FEW_OPEN_FILES = 24 };

struct blob {
    blob_store *store;
    uint32_t number;
    uint64_t bytes, last_page;
    uint64_t file_number, file_bytes;
    int file;       /* or NO_FILE: each fast read then opens it */
    bool fast;      /* the file has the expected layout */
    bool inherited; /* so `bytes` and `fast` are known */
    atomic_uint references;
    bool attached, discarded, linked, shared; /* guarded by the store's `listing` */
};

struct blob_store {
    file_path folder, second_folder;
    instance_options options;
    bool fast_reads;
    long reserved_files; /* in kept_files, for RocksDB */
    atomic_uint next_number;

    pthread_mutex_t writing; /* one change to the database at a time; guards the next three */
    bool failed;             /* `live` only serves reads, until it is replaced */
    bool has_links;
    manifest_mark sound; /* without links: as of before the last change */

    pthread_rwlock_t lock; /* taken exclusively only to change these two, under `writing` */
    instance live;
    const char *live_folder;

    pthread_mutex_t listing; /* guards the rest */
    buffer blobs;            /* of pointers; by number, until the first write */
    blob_usage usage;
    size_t discarded;
};

struct blob_writer {
    blob_store *store;
    uint32_t number;
    file_path path;
    table_writer *table;
};

/* Descriptors that the process's stores may keep open. */
static atomic_long kept_files;

/* Half of the process's limit, since the trainer needs some too. */
static long spare_files(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return 0;
    return (long)MIN(limit.rlim_cur / 2, MIB) - kept_files;
}

static blob **blobs_of(const blob_store *store)
{
    return store->blobs.data;
}

static status outcome(const blob_store *store, const char *verb, char *error)
{
    return instance_outcome(store->folder.chars, verb, error);
}

/* ---- Reading ---- */

static int open_file(const blob *self)
{
    blob_store *store = self->store;
    file_path path;
    pthread_rwlock_rdlock(&store->lock);
    int file =
        path_format(&path, TABLE_FILE, store->live_folder, self->file_number) == STATUS_OK
            ? open(path.chars, O_RDONLY | O_CLOEXEC | (store->options.direct_reads ? O_DIRECT : 0))
            : NO_FILE;
    int error = errno;
    pthread_rwlock_unlock(&store->lock);
    errno = error;
    return file;
}

static status cannot_read(const blob *self)
{
    return FAIL(errno == ENODATA ? STATUS_CORRUPT : STATUS_IO_ERROR,
                "cannot read " TABLE_FILE "%s: %s", self->store->folder.chars, self->file_number,
                self->store->options.direct_reads ? " with direct reads" : "",
                errno == ENODATA ? "it is cut short" : strerror(errno));
}

status blob_damaged(const blob *self, const char *what)
{
    return FAIL(STATUS_CORRUPT, TABLE_FILE " is damaged: %s", self->store->folder.chars,
                self->file_number, what);
}

static size_t page_bytes(const blob *self, uint64_t page)
{
    return MIN(self->bytes - page * PAGE_BYTES, PAGE_BYTES);
}

static status read_fast(const blob *self, uint64_t page, size_t offset, size_t count, void *out)
{
    int file = self->file != NO_FILE ? self->file : open_file(self);
    bool done = file >= 0 && table_file_read(file, self->store->options.direct_reads, page,
                                             page_bytes(self, page), offset, count, out);
    status result = done ? STATUS_OK : cannot_read(self);
    if (file >= 0 && self->file == NO_FILE) close(file);
    return result;
}

/* Copies as much of [offset, offset + count) as the page has, and gives its size. */
static status get_page(const blob *self, uint64_t page, size_t offset, size_t count, void *out,
                       size_t *size)
{
    blob_store *store = self->store;
    disk_key key = key_of(self->number, page);
    char *error = NULL;
    *size = 0;
    pthread_rwlock_rdlock(&store->lock);
    /* The pages that are read whole, to check a file or in a scan, are rarely wanted again. */
    const rocksdb_readoptions_t *reads =
        count == PAGE_BYTES ? store->live.uncached_reads : store->live.reads;
    rocksdb_pinnableslice_t *value =
        rocksdb_get_pinned(store->live.rocks, reads, key.bytes, KEY_BYTES, &error);
    if (value) {
        const char *bytes = rocksdb_pinnableslice_value(value, size);
        if (offset < *size) memcpy(out, bytes + offset, MIN(count, *size - offset));
        rocksdb_pinnableslice_destroy(value);
    }
    pthread_rwlock_unlock(&store->lock);
    TRY(outcome(store, "read", error));
    bool whole = page < self->last_page ? *size == PAGE_BYTES : *size && *size <= PAGE_BYTES;
    return whole ? STATUS_OK : blob_damaged(self, "a page is missing, or has the wrong size");
}

status blob_read(const blob *self, uint64_t offset, size_t count, void *out)
{
    if (offset > self->bytes || count > self->bytes - offset)
        return blob_damaged(self, "it is shorter than its contents");
    for (size_t done = 0, size; done < count;) {
        uint64_t page = (offset + done) / PAGE_BYTES;
        size_t start = (offset + done) % PAGE_BYTES, part = MIN(count - done, PAGE_BYTES - start);
        char *into = (char *)out + done;
        TRY(self->fast ? read_fast(self, page, start, part, into)
                       : get_page(self, page, start, part, into, &size));
        done += part;
    }
    return STATUS_OK;
}

/* Finds the blob's length, and whether the fast path reads what RocksDB does. */
static status compare_reads(blob *self, char *expected, char *found)
{
    self->fast = self->store->fast_reads;
    for (uint64_t page = self->last_page;; page = 0) {
        size_t size;
        TRY(get_page(self, page, 0, PAGE_BYTES, expected, &size));
        if (page == self->last_page) self->bytes = page * PAGE_BYTES + size;
        status result = self->fast ? read_fast(self, page, 0, size, found) : STATUS_OK;
        if (result == STATUS_IO_ERROR) return result;
        self->fast = self->fast && result == STATUS_OK && memcmp(expected, found, size) == 0;
        if (page == 0) return STATUS_OK;
    }
}

static status attach(blob *self)
{
    blob_store *store = self->store;
    if (store->fast_reads && (blobs_hold_files(store) || spare_files() > 0)) {
        self->file = open_file(self);
        if (self->file < 0) return cannot_read(self);
        kept_files++;
        /* Both only save time. The first needs the file's owner. */
        (void)fcntl(self->file, F_SETFL, fcntl(self->file, F_GETFL) | O_NOATIME);
        (void)posix_fadvise(self->file, 0, 0, POSIX_FADV_RANDOM);
    }
    if (!self->inherited) {
        buffer pages = {0};
        TRY(buffer_reserve(&pages, 2 * PAGE_BYTES));
        status result = compare_reads(self, pages.data, (char *)pages.data + PAGE_BYTES);
        buffer_free(&pages);
        TRY(result);
    }
    pthread_mutex_lock(&store->listing);
    self->attached = true;
    store->usage.slow_files += !self->fast;
    pthread_mutex_unlock(&store->listing);
    return STATUS_OK;
}

/* ---- The list ---- */

/* Gives the blob number of RocksDB's file, or false if its keys are not those of one blob. */
static bool parse_file(const rocksdb_livefiles_t *files, int index, blob *into)
{
    size_t first_size, last_size;
    const char *first = rocksdb_livefiles_smallestkey(files, index, &first_size);
    const char *last = rocksdb_livefiles_largestkey(files, index, &last_size);
    const char *name = rocksdb_livefiles_name(files, index);
    uint32_t last_number;
    uint64_t first_page;
    into->file_number = strtoull(name + strspn(name, "/"), NULL, 10);
    into->file_bytes = rocksdb_livefiles_size(files, index);
    return parse_key(first, first_size, &into->number, &first_page) &&
           parse_key(last, last_size, &last_number, &into->last_page) && first_page == 0 &&
           last_number == into->number && into->last_page <= into->file_bytes / PAGE_BYTES;
}

/* Makes room in the list for a blob that is about to exist. Call it with `writing` held. */
static status prepare(blob_store *store, blob **created)
{
    pthread_mutex_lock(&store->listing);
    status result = buffer_extend(&store->blobs, (store->usage.files + 1) * sizeof(blob *));
    pthread_mutex_unlock(&store->listing);
    TRY(result);
    TRY(ALLOC(*created, 1));
    **created = (blob){store, .file = NO_FILE};
    return STATUS_OK;
}

static void enlist(blob *self)
{
    blob_store *store = self->store;
    pthread_mutex_lock(&store->listing);
    blobs_of(store)[store->usage.files++] = self;
    store->usage.file_bytes += self->file_bytes;
    pthread_mutex_unlock(&store->listing);
}

static void blob_free(blob *self)
{
    if (self->file != NO_FILE) {
        close(self->file);
        kept_files--;
    }
    free(self);
}

static int compare_numbers(const void *a, const void *b)
{
    uint32_t left = (*(blob *const *)a)->number, right = (*(blob *const *)b)->number;
    return (left > right) - (left < right);
}

/* Only until the first write. NULL if there is none. */
static blob *find_blob(const blob_store *store, uint32_t number)
{
    const blob *wanted = &(blob){.number = number};
    blob **found = store->usage.files ? bsearch(&wanted, blobs_of(store), store->usage.files,
                                                sizeof(blob *), compare_numbers)
                                      : NULL;
    return found ? *found : NULL;
}

status blob_attach(blob_store *store, uint32_t number, blob **attached)
{
    blob *found = find_blob(store, number);
    if (!found || found->attached)
        return FAIL(STATUS_CORRUPT, "%s is damaged: blob %u is missing, or is named twice",
                    store->folder.chars, number);
    *attached = found;
    return attach(found);
}

void blobs_inherit(blob_store *store, const blob_store *previous,
                   bool (*is_same_file)(const void *context, const char *name), const void *context)
{
    for (size_t i = 0; i < store->usage.files; i++) {
        blob *self = blobs_of(store)[i];
        const blob *old = find_blob(previous, self->number);
        char name[32];
        (void)snprintf(name, sizeof name, TABLE_NAME, self->file_number);
        self->inherited = old && old->attached && old->file_number == self->file_number &&
                          is_same_file(context, name);
        if (!self->inherited) continue;
        self->bytes = old->bytes;
        self->fast = old->fast && store->fast_reads;
    }
}

bool blob_is_inherited(const blob *self)
{
    return self->inherited;
}

void blob_discard(blob *self)
{
    pthread_mutex_lock(&self->store->listing);
    self->store->discarded += !self->discarded;
    self->discarded = true;
    pthread_mutex_unlock(&self->store->listing);
}

void blobs_discard_unattached(blob_store *store)
{
    for (size_t i = 0; i < store->usage.files; i++)
        if (!blobs_of(store)[i]->attached) blob_discard(blobs_of(store)[i]);
}

void blobs_mark_shared(blob_store *store)
{
    pthread_mutex_lock(&store->listing);
    store->usage.shared_bytes = 0;
    for (size_t i = 0; i < store->usage.files; i++) {
        blob *each = blobs_of(store)[i];
        each->shared |= each->linked;
        store->usage.shared_bytes += each->shared ? each->file_bytes : 0;
    }
    pthread_mutex_unlock(&store->listing);
}

void blob_retain(blob *self)
{
    self->references++;
}

void blob_release(blob *self)
{
    self->references--;
}

uint32_t blob_number(const blob *self)
{
    return self->number;
}

uint64_t blob_bytes(const blob *self)
{
    return self->bytes;
}

blob_usage blobs_measure(blob_store *store)
{
    pthread_mutex_lock(&store->listing);
    blob_usage usage = store->usage;
    pthread_mutex_unlock(&store->listing);
    /* An estimate, since RocksDB's own figure takes long to get. */
    uint64_t open_files = MIN(usage.files, (uint32_t)store->options.open_files);
    usage.memory_bytes = open_files * OPEN_FILE_BYTES + usage.files * sizeof(blob);
    pthread_rwlock_rdlock(&store->lock);
    if (store->live.cache) usage.memory_bytes += rocksdb_cache_get_usage(store->live.cache);
    pthread_rwlock_unlock(&store->lock);
    return usage;
}

/* ---- Opening and closing ---- */

status blobs_create(const char *folder, const blob_options *options, blob_store **created)
{
    TRY(ALLOC(*created, 1));
    blob_store *store = *created;
    pthread_mutex_init(&store->writing, NULL);
    pthread_mutex_init(&store->listing, NULL);
    shared_lock_init(&store->lock);
    const char *fast = getenv("EBBKV_FAST_READS");
    store->fast_reads = !fast || strcmp(fast, "0") != 0;
    store->next_number = ROOT_BLOB + 1;

    /* The fast path leaves RocksDB little to read. */
    long most_files = MIN(spare_files() / 2, (long)(options->memory_bytes / OPEN_FILE_BYTES));
    store->options = (instance_options){
        store->fast_reads ? MIN(options->memory_bytes / 8, MIB) : options->memory_bytes / 2,
        store->fast_reads ? FEW_OPEN_FILES : (int)MAX(most_files / 2, FEW_OPEN_FILES),
        options->readonly, options->direct_reads};
    if (options->readonly && options->file_count <= MAX(most_files, FEW_OPEN_FILES))
        store->options.open_files = ALL_FILES;
    store->reserved_files =
        blobs_hold_files(store) ? (long)options->file_count : store->options.open_files;
    kept_files += store->reserved_files;
    TRY(path_format(&store->folder, "%s", folder));
    return path_format(&store->second_folder, "%s.second", folder);
}

void blobs_close(blob_store *store)
{
    if (!store) return;
    for (size_t i = 0; i < store->usage.files; i++) blob_free(blobs_of(store)[i]);
    kept_files -= store->reserved_files;
    buffer_free(&store->blobs);
    instance_close(&store->live);
    pthread_rwlock_destroy(&store->lock);
    pthread_mutex_destroy(&store->listing);
    pthread_mutex_destroy(&store->writing);
    free(store);
}

bool blobs_hold_files(const blob_store *store)
{
    return store->options.open_files == ALL_FILES;
}

static status go_live(blob_store *store, const char *folder)
{
    instance next = {0};
    status result = instance_open(folder, &store->options, &next);
    if (result == STATUS_OK && !store->options.readonly && !store->live.rocks)
        result = folder_has_links(folder, &store->has_links);
    if (result == STATUS_OK) {
        pthread_rwlock_wrlock(&store->lock);
        instance old = store->live;
        store->live = next;
        store->live_folder = folder;
        next = old;
        pthread_rwlock_unlock(&store->lock);
    }
    instance_close(&next);
    return result;
}

status blobs_start(blob_store *store)
{
    TRY(go_live(store, store->folder.chars));
    const rocksdb_livefiles_t *files = rocksdb_livefiles(store->live.rocks);
    status result = STATUS_OK;
    for (int i = 0; i < rocksdb_livefiles_count(files) && result == STATUS_OK; i++) {
        blob *found;
        result = prepare(store, &found);
        if (result != STATUS_OK) break;
        if (!parse_file(files, i, found)) result = blob_damaged(found, "it holds no blob");
        store->next_number = MAX(store->next_number, found->number + 1);
        found->linked = true;
        enlist(found);
    }
    rocksdb_livefiles_destroy(files);
    if (store->usage.files)
        qsort(blobs_of(store), store->usage.files, sizeof(blob *), compare_numbers);
    return result;
}

/* ---- Changing the database. Helpers here are called with `writing` held ---- */

static status link_files(blob_store *store, const char *folder)
{
    TRY(folder_remove(folder));
    if (!store->has_links)
        return database_copy(&store->live, store->live_folder, &store->sound, folder);
    char *error = NULL;
    rocksdb_checkpoint_t *snapshot = rocksdb_checkpoint_object_create(store->live.rocks, &error);
    /* There is never a memtable to flush. */
    if (snapshot) rocksdb_checkpoint_create(snapshot, folder, UINT64_MAX, &error);
    rocksdb_checkpoint_object_destroy(snapshot);
    return outcome(store, "snapshot", error);
}

/* After an I/O error RocksDB refuses writes, and its C API cannot resume. Nor is it safe to close
 * and reopen: its manifest may name the file of a failed ingestion, which it has deleted. A
 * snapshot has only what succeeded, and the old database serves reads until the new one is open. */
static status replace_failed(blob_store *store)
{
    const char *old = store->live_folder;
    const char *next =
        old == store->folder.chars ? store->second_folder.chars : store->folder.chars;
    rocksdb_cancel_all_background_work(store->live.rocks, true);
    TRY(link_files(store, next));
    TRY(go_live(store, next));
    store->failed = false;
    (void)folder_remove(old);
    return STATUS_OK;
}

static status make_writable(blob_store *store)
{
    if (!store->live.rocks) TRY(go_live(store, store->folder.chars));
    if (store->failed) TRY(replace_failed(store));
    return store->has_links ? STATUS_OK : manifest_take_mark(store->live_folder, &store->sound);
}

static status delete_files(blob_store *store, const char *first, const char *last, size_t key_size)
{
    TRY(make_writable(store));
    char *error = NULL;
    rocksdb_delete_file_in_range(store->live.rocks, first, key_size, last, key_size, &error);
    store->failed = error != NULL;
    return outcome(store, "delete", error);
}

static status delete_blob(blob_store *store, uint32_t number)
{
    return delete_files(store, key_of(number, 0).bytes, key_of(number, UINT64_MAX).bytes,
                        KEY_BYTES);
}

static status ingest(blob_store *store, const char *path, uint32_t number, blob *found)
{
    TRY(make_writable(store));
    char *error = NULL;
    rocksdb_ingestexternalfileoptions_t *options = rocksdb_ingestexternalfileoptions_create();
    rocksdb_ingestexternalfileoptions_set_move_files(options, store->has_links);
    rocksdb_ingest_external_file(store->live.rocks, &path, 1, options, &error);
    rocksdb_ingestexternalfileoptions_destroy(options);
    store->failed = error != NULL;
    TRY(outcome(store, "write", error));

    const rocksdb_livefiles_t *files = rocksdb_livefiles(store->live.rocks);
    int index = rocksdb_livefiles_count(files);
    while (--index >= 0 && !(parse_file(files, index, found) && found->number == number)) continue;
    rocksdb_livefiles_destroy(files);
    if (index >= 0) return STATUS_OK;
    /* If RocksDB 7.8 fails to read a file's first block, it reports success and files it under the
     * empty key, where no read looks. */
    TRY(delete_files(store, "", "", 0));
    return FAIL(STATUS_IO_ERROR,
                "cannot write the rows in %s: a new file could not be read back: %s",
                store->folder.chars, strerror(EIO));
}

static status add_file(blob_store *store, const char *path, uint32_t number, blob **added)
{
    TRY(prepare(store, added));
    status result = ingest(store, path, number, *added);
    if (result == STATUS_OK)
        enlist(*added);
    else
        free(*added);
    return result;
}

status blob_begin(blob_store *store, bool is_root, blob_writer **writer)
{
    *writer = NULL;
    /* The last root must be gone before its number is used again. */
    if (is_root) TRY(blobs_sweep(store));
    TRY(ALLOC(*writer, 1));
    blob_writer *self = *writer;
    *self = (blob_writer){.store = store, .number = is_root ? ROOT_BLOB : store->next_number++};
    TRY(path_format(&self->path, "%s.%u.incoming", store->folder.chars, self->number));
    return table_writer_open(self->path.chars, self->number, &self->table);
}

status blob_append(blob_writer *writer, const void *bytes, size_t count)
{
    return table_writer_append(writer->table, bytes, count);
}

static status commit(blob_writer *writer, blob **written)
{
    blob_store *store = writer->store;
    TRY(table_writer_finish(writer->table));
    blob *added;
    pthread_mutex_lock(&store->writing);
    status result = add_file(store, writer->path.chars, writer->number, &added);
    pthread_mutex_unlock(&store->writing);
    TRY(result);
    pthread_mutex_lock(&store->listing);
    store->usage.written_bytes += added->file_bytes;
    pthread_mutex_unlock(&store->listing);

    result = attach(added);
    if (store->options.direct_reads && added->file != NO_FILE)
        (void)posix_fadvise(added->file, 0, 0, POSIX_FADV_DONTNEED);
    if (result == STATUS_OK)
        *written = added;
    else
        blob_discard(added);
    return result;
}

status blob_end(blob_writer *writer, status so_far, blob **written)
{
    if (!writer) return so_far;
    status result = so_far == STATUS_OK ? commit(writer, written) : so_far;
    table_writer_free(writer->table);
    free(writer);
    return result;
}

/* Gives the place of a blob that can be deleted, or false. Only `writing` lets the list change. */
static bool find_garbage(blob_store *store, size_t *place)
{
    pthread_mutex_lock(&store->listing);
    blob **blobs = blobs_of(store);
    size_t count = store->discarded ? store->usage.files : 0;
    while (*place < count && (!blobs[*place]->discarded || blobs[*place]->references)) ++*place;
    pthread_mutex_unlock(&store->listing);
    return *place < count;
}

static status sweep(blob_store *store)
{
    for (size_t place = 0; find_garbage(store, &place);) {
        blob *gone = blobs_of(store)[place];
        TRY(delete_blob(store, gone->number));
        pthread_mutex_lock(&store->listing);
        blobs_of(store)[place] = blobs_of(store)[--store->usage.files];
        store->discarded--;
        store->usage.file_bytes -= gone->file_bytes;
        store->usage.shared_bytes -= gone->shared ? gone->file_bytes : 0;
        store->usage.slow_files -= gone->attached && !gone->fast;
        pthread_mutex_unlock(&store->listing);
        blob_free(gone);
    }
    return STATUS_OK;
}

status blobs_sweep(blob_store *store)
{
    pthread_mutex_lock(&store->writing);
    status result = sweep(store);
    pthread_mutex_unlock(&store->writing);
    return result;
}

/* Gives the numbers of the blobs that are not wanted. `others` has room for all. */
static size_t mark_linked(blob_store *store, blob *const *wanted, size_t count, uint32_t *others)
{
    size_t found = 0;
    pthread_mutex_lock(&store->listing);
    for (size_t i = 0; i < store->usage.files; i++) blobs_of(store)[i]->linked = false;
    for (size_t i = 0; i < count; i++) wanted[i]->linked = true;
    for (size_t i = 0; i < store->usage.files; i++)
        if (!blobs_of(store)[i]->linked) others[found++] = blobs_of(store)[i]->number;
    pthread_mutex_unlock(&store->listing);
    return found;
}

/* RocksDB links a database whole, so the blobs that are not wanted are deleted from the new one. */
static status delete_from(const char *folder, const uint32_t *numbers, size_t count)
{
    instance linked = {0};
    status result =
        instance_open(folder, &(instance_options){0, FEW_OPEN_FILES, false, false}, &linked);
    for (size_t i = 0; i < count && result == STATUS_OK; i++) {
        char *error = NULL;
        rocksdb_delete_file_in_range(linked.rocks, key_of(numbers[i], 0).bytes, KEY_BYTES,
                                     key_of(numbers[i], UINT64_MAX).bytes, KEY_BYTES, &error);
        result = instance_outcome(folder, "delete", error);
    }
    instance_close(&linked);
    return result;
}

status blobs_link(blob_store *store, blob *const *wanted, size_t count, const char *folder)
{
    uint32_t *others = NULL;
    pthread_mutex_lock(&store->writing);
    status result = ALLOC(others, store->usage.files);
    size_t other_count = result == STATUS_OK ? mark_linked(store, wanted, count, others) : 0;
    if (result == STATUS_OK) result = make_writable(store);
    if (result == STATUS_OK) result = link_files(store, folder);
    pthread_mutex_unlock(&store->writing);
    if (result == STATUS_OK && other_count) result = delete_from(folder, others, other_count);
    free(others);
    return result;
}

bool database_file_is_needed(const char *name)
{
    return database_file_is_immutable(name) || strcmp(name, "CURRENT") == 0 ||
           strncmp(name, "MANIFEST-", strlen("MANIFEST-")) == 0;
}

bool database_file_is_immutable(const char *name)
{
    const char *extension = strrchr(name, '.');
    return extension && strcmp(extension, ".sst") == 0;
}

#include "kvstore/checkpoint/checkpoint.h"

#include "kvstore/base/crc32c.h"
#include "kvstore/base/sort.h"
#include "kvstore/disk/rocksdb/blobs.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_NAME "%06" PRIu64 "-step-%" PRIu64
#define SHARD_FOLDER "rank-%u"
#define COMMITTED "MANIFEST"
#define UNCOMMITTED "MANIFEST.tmp"
#define MAX_MANIFEST_BYTES (256 * MIB)

/* A trainer can prune the newest checkpoint between a reader's listing and its hold. */
enum { CHOOSE_ATTEMPTS = 100 };

static status entry_path(const char *path, checkpoint_id id, const char *name, file_path *entry)
{
    return path_format(entry, "%s/checkpoints/" FOLDER_NAME "%s%s", path, id.serial, id.step,
                       *name ? "/" : "", name);
}

status checkpoint_folder(const char *path, checkpoint_id id, file_path *folder)
{
    return entry_path(path, id, "", folder);
}

static status shard_path(const char *path, checkpoint_id id, uint32_t rank, const char *name,
                         file_path *entry)
{
    return path_format(entry, "%s/checkpoints/" FOLDER_NAME "/" SHARD_FOLDER "%s%s", path,
                       id.serial, id.step, rank, *name ? "/" : "", name);
}

status checkpoint_shard_folder(const char *path, checkpoint_id id, uint32_t rank, file_path *folder)
{
    return shard_path(path, id, rank, "", folder);
}

/* ---- Listing ---- */

static status has_entry(const char *path, checkpoint_id id, const char *name, bool *present)
{
    file_path entry;
    struct stat info;
    TRY(entry_path(path, id, name, &entry));
    *present = stat(entry.chars, &info) == 0;
    return *present || errno == ENOENT ? STATUS_OK : file_error("look at", entry.chars);
}

/* Shards without either manifest mean that a committed one went missing. Looking twice tells that
 * from a folder that a live writer is creating, committing or removing. */
static status is_committed(const char *path, checkpoint_id id, bool *committed)
{
    bool has_shards = true;
    for (int look = 0; look < 2; look++) {
        bool present;
        TRY(has_entry(path, id, COMMITTED, committed));
        TRY(has_entry(path, id, UNCOMMITTED, &present));
        if (*committed || present) return STATUS_OK;
        TRY(has_entry(path, id, "rank-0", &present));
        has_shards &= present;
    }
    *committed = has_shards;
    return STATUS_OK;
}

/* Keys are serials, and values steps. */
typedef struct folder_list {
    buffer items;
    size_t count;
} folder_list;

static status note_folder(void *context, const char *name)
{
    folder_list *found = context;
    char *end;
    checkpoint_id id = {strtoull(name, &end, 10), 0};
    if (strncmp(end, "-step-", 6) == 0) id.step = strtoull(end + 6, NULL, 10);
    char expected[64];
    (void)snprintf(expected, sizeof expected, FOLDER_NAME, id.serial, id.step);
    if (!id.serial || strcmp(name, expected) != 0) return STATUS_OK;
    TRY(buffer_extend(&found->items, 2 * (found->count + 1) * sizeof(sort_item)));
    ((sort_item *)found->items.data)[found->count++] = (sort_item){id.serial, id.step};
    return STATUS_OK;
}

/* Complete or not. */
static status list_folders(const char *path, checkpoint_id **ids, size_t *count)
{
    file_path parent;
    TRY(path_format(&parent, "%s/checkpoints", path));
    folder_list found = {0};
    status result = folder_visit(parent.chars, note_folder, &found);
    if (result == STATUS_OK) result = ALLOC(*ids, found.count);
    if (result == STATUS_OK) {
        sort_item *items = found.items.data;
        if (found.count) sort_items(items, found.count);
        for (*count = 0; *count < found.count; ++*count)
            (*ids)[*count] = (checkpoint_id){items[*count].key, items[*count].value};
    }
    buffer_free(&found.items);
    return result;
}

status checkpoint_list(const char *path, checkpoint_id **ids, size_t *count)
{
    size_t folders;
    TRY(list_folders(path, ids, &folders));
    status result = STATUS_OK;
    *count = 0;
    for (size_t i = 0; i < folders && result == STATUS_OK; i++) {
        bool committed = false;
        result = is_committed(path, (*ids)[i], &committed);
        if (committed) (*ids)[(*count)++] = (*ids)[i];
    }
    if (result != STATUS_OK) free(*ids);
    return result;
}

static status find_checkpoint(const char *path, const uint64_t *step, checkpoint_id *id)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list(path, &ids, &count));
    *id = (checkpoint_id){0};
    char steps[256] = "none";
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        if (!step || ids[i].step == *step) *id = ids[i];
        if (length < sizeof steps)
            length += (size_t)snprintf(steps + length, sizeof steps - length, "%s%" PRIu64,
                                       i ? ", " : "", ids[i].step);
    }
    free(ids);
    if (id->serial || !step) return STATUS_OK;
    return FAIL(STATUS_NOT_FOUND, "%s has no checkpoint at step %" PRIu64 "; it has: %s", path,
                *step, steps);
}

void checkpoint_release_hold(int *hold)
{
    if (*hold == NO_HOLD) return;
    flock(*hold, LOCK_UN); /* a forked child may share it */
    close(*hold);
    *hold = NO_HOLD;
}

/* False if the opposite kind of hold is taken. Where the file system has no such locks, a reader
 * that loses the race gets an error for a missing file. */
static bool take_hold(const char *folder, int kind, int *hold)
{
    *hold = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *hold == NO_HOLD || flock(*hold, kind) == 0 || errno != EWOULDBLOCK;
}

status checkpoint_hold(const char *path, checkpoint_id id, int *hold)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    if (take_hold(folder.chars, LOCK_SH | LOCK_NB, hold) && *hold != NO_HOLD) return STATUS_OK;
    return file_error("hold", folder.chars);
}

status checkpoint_find(const char *path, const uint64_t *step, checkpoint_id *id, int *hold)
{
    for (int attempt = 0; attempt < CHOOSE_ATTEMPTS; attempt++) {
        file_path folder;
        TRY(find_checkpoint(path, step, id));
        if (!id->serial) return STATUS_OK;
        TRY(checkpoint_folder(path, *id, &folder));
        bool committed = false;
        if (take_hold(folder.chars, LOCK_SH | LOCK_NB, hold))
            TRY(is_committed(path, *id, &committed));
        if (committed) return STATUS_OK;
        checkpoint_release_hold(hold);
        usleep(1000);
    }
    return FAIL(STATUS_IO_ERROR,
                "the checkpoints in %s keep being pruned before they can be opened", path);
}

/* ---- Reading ---- */

static status missing_is_damage(status result, const char *file)
{
    return result == STATUS_NOT_FOUND ? FAIL(STATUS_CORRUPT, "%s is missing", file) : result;
}

static status compare_digests(const char *file, file_digest found, file_digest expected)
{
    if (found.size != expected.size)
        return FAIL(STATUS_CORRUPT, "%s is damaged: it has %" PRIu64 " bytes, not %" PRIu64, file,
                    found.size, expected.size);
    if (found.crc != expected.crc)
        return FAIL(STATUS_CORRUPT, "%s is damaged: its checksum does not match", file);
    return STATUS_OK;
}

/* A manifest ends with the checksum of all before it, and the checksum of such a whole is a
 * constant. So one is named by that last word. */
static file_digest digest_of_manifest(const buffer *bytes, size_t size)
{
    return (file_digest){size, crc32c(0, bytes->data, size - MIN(size, sizeof(uint32_t)))};
}

static status read_manifest(const char *folder, manifest *stored, file_digest *digest)
{
    file_path file;
    TRY(path_format(&file, "%s/" COMMITTED, folder));
    buffer bytes = {0};
    size_t size;
    status result =
        missing_is_damage(file_read(file.chars, MAX_MANIFEST_BYTES, &bytes, &size), file.chars);
    if (result == STATUS_OK) result = manifest_decode(bytes.data, size, file.chars, stored);
    if (result == STATUS_OK && digest) *digest = digest_of_manifest(&bytes, size);
    buffer_free(&bytes);
    return result;
}

static status read_shard(const char *folder, const manifest *stored, uint32_t rank,
                         shard_manifest *shard)
{
    file_path file;
    TRY(path_format(&file, "%s/" SHARD_FOLDER "/SHARD", folder, rank));
    buffer bytes = {0};
    size_t size;
    status result =
        missing_is_damage(file_read(file.chars, MAX_MANIFEST_BYTES, &bytes, &size), file.chars);
    if (result == STATUS_OK)
        result =
            compare_digests(file.chars, digest_of_manifest(&bytes, size), stored->shards[rank]);
    if (result == STATUS_OK) result = shard_manifest_decode(bytes.data, size, file.chars, shard);
    if (result == STATUS_OK && shard->table_count != stored->table_count)
        result = FAIL(STATUS_CORRUPT, "%s is damaged: it lists other tables", file.chars);
    if (result == STATUS_OK && (stored->version == 1) != (shard->rules != NULL))
        result = FAIL(STATUS_CORRUPT, "%s is damaged: it has another format version", file.chars);
    buffer_free(&bytes);
    return result;
}

status checkpoint_read_manifest(const char *path, checkpoint_id id, manifest *stored)
{
    *stored = (manifest){0};
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    return read_manifest(folder.chars, stored, NULL);
}

status checkpoint_read_shard(const char *path, checkpoint_id id, const manifest *stored,
                             uint32_t rank, shard_manifest *shard)
{
    *shard = (shard_manifest){0};
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    return read_shard(folder.chars, stored, rank, shard);
}

static status visit_shard(const shard_manifest *shard, uint32_t rank, file_digest own,
                          file_visitor *visit, void *context)
{
    file_path name;
    TRY(path_format(&name, SHARD_FOLDER "/SHARD", rank));
    TRY(visit(context, name.chars, own));
    for (uint32_t i = 0; i < shard->file_count; i++) {
        TRY(path_format(&name, SHARD_FOLDER "/%s", rank, shard->files[i].name));
        TRY(visit(context, name.chars, shard->files[i].digest));
    }
    return STATUS_OK;
}

status checkpoint_visit_files(const char *folder, file_visitor *visit, void *context,
                              uint64_t *step)
{
    manifest stored = {0};
    file_digest digest;
    status result = read_manifest(folder, &stored, &digest);
    if (result == STATUS_OK) result = visit(context, COMMITTED, digest);
    for (uint32_t rank = 0; result == STATUS_OK && rank < stored.ranks; rank++) {
        shard_manifest shard = {0};
        result = read_shard(folder, &stored, rank, &shard);
        if (result == STATUS_OK)
            result = visit_shard(&shard, rank, stored.shards[rank], visit, context);
        shard_manifest_free(&shard);
    }
    *step = stored.step;
    manifest_free(&stored);
    return result;
}

/* The same table file in another manifest of the same database, or NULL. */
static const stored_file *same_file(const shard_manifest *other, const char *name, const char *file)
{
    const stored_file *listed =
        other && database_file_is_immutable(name) ? shard_manifest_find(other, name) : NULL;
    struct stat info;
    return listed && stat(file, &info) == 0 && (uint64_t)info.st_size == listed->digest.size
               ? listed
               : NULL;
}

status checkpoint_verify_shard(const char *path, checkpoint_id id, uint32_t rank,
                               const shard_manifest *shard, const shard_manifest *known)
{
    for (const stored_file *listed = shard->files; listed < shard->files + shard->file_count;
         listed++) {
        file_path file;
        TRY(shard_path(path, id, rank, listed->name, &file));
        const stored_file *checked = same_file(known, listed->name, file.chars);
        if (checked && compare_digests(file.chars, checked->digest, listed->digest) == STATUS_OK)
            continue;
        file_digest found;
        TRY(missing_is_damage(file_measure(file.chars, &found), file.chars));
        TRY(compare_digests(file.chars, found, listed->digest));
    }
    return STATUS_OK;
}

status checkpoint_verify(const char *path, checkpoint_id id)
{
    manifest stored;
    status result = checkpoint_read_manifest(path, id, &stored);
    for (uint32_t rank = 0; result == STATUS_OK && rank < stored.ranks; rank++) {
        shard_manifest shard;
        result = checkpoint_read_shard(path, id, &stored, rank, &shard);
        if (result == STATUS_OK) result = checkpoint_verify_shard(path, id, rank, &shard, NULL);
        shard_manifest_free(&shard);
    }
    manifest_free(&stored);
    return result;
}

status checkpoint_advise(const char *path, checkpoint_id id, status result)
{
    if (result != STATUS_CORRUPT && result != STATUS_INCOMPATIBLE) return result;
    failure damage;
    failure_capture(&damage, result);
    checkpoint_id *ids;
    size_t count;
    if (checkpoint_list(path, &ids, &count) != STATUS_OK) return failure_raise(&damage);
    while (count && (ids[count - 1].serial >= id.serial ||
                     checkpoint_verify(path, ids[count - 1]) != STATUS_OK))
        count--;
    if (count)
        status_set_message("%s. The checkpoint at step %" PRIu64 " is still whole: open that step",
                           damage.message, ids[count - 1].step);
    else
        status_set_message("%s. No older checkpoint is whole", damage.message);
    free(ids);
    return result;
}

status checkpoint_clone_shard(const char *path, checkpoint_id id, uint32_t rank,
                              const shard_manifest *shard, const char *folder)
{
    TRY(folder_create(folder));
    for (const stored_file *listed = shard->files; listed < shard->files + shard->file_count;
         listed++) {
        file_path from;
        file_path to;
        TRY(shard_path(path, id, rank, listed->name, &from));
        TRY(path_format(&to, "%s/%s", folder, listed->name));
        if (!database_file_is_immutable(listed->name) || link(from.chars, to.chars) != 0)
            TRY(file_copy(from.chars, to.chars));
    }
    return STATUS_OK;
}

typedef struct file_census {
    file_path folder;
    uint32_t rank, ranks;
    buffer files; /* sort_items of inode and size */
    size_t count;
} file_census;

static status count_file(void *context, const char *name)
{
    file_census *census = context;
    file_path file;
    struct stat info;
    TRY(path_format(&file, "%s/%s", census->folder.chars, name));
    if (stat(file.chars, &info) != 0) return STATUS_OK;
    TRY(buffer_extend(&census->files, 2 * (census->count + 1) * sizeof(sort_item)));
    ((sort_item *)census->files.data)[census->count++] = (sort_item){info.st_ino, info.st_size};
    return STATUS_OK;
}

static status count_shards(const char *path, checkpoint_id id, file_census *census)
{
    for (uint32_t rank = census->rank;; rank += census->ranks) {
        size_t before = census->count;
        TRY(checkpoint_shard_folder(path, id, rank, &census->folder));
        TRY(folder_visit(census->folder.chars, count_file, census));
        if (census->count == before) return STATUS_OK;
    }
}

status checkpoint_measure(const char *path, uint32_t rank, uint32_t ranks, uint64_t *bytes)
{
    checkpoint_id *ids;
    size_t count;
    TRY(list_folders(path, &ids, &count));
    file_census census = {.rank = rank, .ranks = ranks};
    status result = STATUS_OK;
    for (size_t i = 0; i < count && result == STATUS_OK; i++)
        result = count_shards(path, ids[i], &census);
    sort_item *files = census.files.data;
    sort_items(files, census.count);
    uint64_t sum = 0;
    for (size_t i = drop_repeated_keys(files, census.count); files && i--;) sum += files[i].value;
    if (result == STATUS_OK) *bytes = sum;
    buffer_free(&census.files);
    free(ids);
    return result;
}

/* ---- Writing ---- */

static status next_id(const char *path, uint64_t step, checkpoint_id *id)
{
    checkpoint_id *ids;
    size_t count;
    TRY(list_folders(path, &ids, &count));
    *id = (checkpoint_id){count ? ids[count - 1].serial + 1 : 1, step};
    /* What a killed writer left may take the room that this one needs. */
    for (size_t i = 0; i < count; i++) {
        bool committed;
        if (is_committed(path, ids[i], &committed) == STATUS_OK && !committed)
            (void)checkpoint_remove(path, ids[i]);
    }
    free(ids);
    return STATUS_OK;
}

status checkpoint_begin(const char *path, uint64_t step, checkpoint_id *id)
{
    file_path folder;
    file_path marker;
    TRY(next_id(path, step, id));
    TRY(checkpoint_folder(path, *id, &folder));
    TRY(entry_path(path, *id, UNCOMMITTED, &marker));
    TRY(folder_create(folder.chars));
    TRY(file_write(marker.chars, "", 0));
    return file_sync(folder.chars);
}

typedef struct shard_writer {
    const char *path;
    checkpoint_id id;
    uint32_t rank;
    const char *staged;
    const shard_ancestor *ancestor;
    shard_manifest *shard;
    buffer files;
} shard_writer;

static status bring_over(const shard_writer *writer, const char *name, file_digest *digest)
{
    file_path from;
    file_path to;
    TRY(path_format(&from, "%s/%s", writer->staged, name));
    TRY(shard_path(writer->path, writer->id, writer->rank, name, &to));
    const shard_ancestor *ancestor = writer->ancestor;
    const stored_file *known = same_file(ancestor ? &ancestor->shard : NULL, name, from.chars);
    bool linked = ancestor && database_file_is_immutable(name) && link(from.chars, to.chars) == 0;
    if (!linked && known) {
        /* Scratch is on another file system, but the last checkpoint has this file. */
        file_path earlier;
        TRY(shard_path(writer->path, ancestor->id, writer->rank, name, &earlier));
        linked = link(earlier.chars, to.chars) == 0;
    }
    if (!linked) TRY(file_copy(from.chars, to.chars));
    if (known) {
        *digest = known->digest;
        return STATUS_OK;
    }
    if (linked) TRY(file_sync(to.chars));
    return file_measure(from.chars, digest);
}

static status add_file(void *context, const char *name)
{
    shard_writer *writer = context;
    shard_manifest *shard = writer->shard;
    if (!database_file_is_needed(name)) return STATUS_OK;
    TRY(buffer_extend(&writer->files, (shard->file_count + 1) * sizeof(stored_file)));
    shard->files = writer->files.data;
    stored_file *file = &shard->files[shard->file_count];
    TRY(alloc_string(&file->name, name));
    shard->file_count++;
    return bring_over(writer, name, &file->digest);
}

status checkpoint_write_shard(const char *path, checkpoint_id id, uint32_t rank, const char *staged,
                              const shard_ancestor *ancestor, shard_manifest *shard,
                              file_digest *digest)
{
    file_path folder;
    file_path file;
    TRY(shard_path(path, id, rank, "SHARD", &file));
    struct stat info;
    TRY(entry_path(path, id, UNCOMMITTED, &folder));
    if (stat(folder.chars, &info) != 0)
        return FAIL(STATUS_IO_ERROR, "rank %u cannot see %s: %s. All ranks must share the path",
                    rank, folder.chars, strerror(errno));
    TRY(checkpoint_shard_folder(path, id, rank, &folder));
    TRY(folder_create(folder.chars));
    shard_writer writer = {path, id, rank, staged, ancestor, shard, {0}};
    TRY(folder_visit(staged, add_file, &writer));
    shard_manifest_sort(shard);

    buffer bytes = {0};
    size_t size;
    status result = shard_manifest_encode(shard, &bytes, &size);
    if (result == STATUS_OK) {
        *digest = digest_of_manifest(&bytes, size);
        result = file_write(file.chars, bytes.data, size);
    }
    buffer_free(&bytes);
    return result == STATUS_OK ? file_sync(folder.chars) : result;
}

static status rename_manifest(const char *path, checkpoint_id id, const char *from, const char *to)
{
    file_path source;
    file_path target;
    TRY(entry_path(path, id, from, &source));
    TRY(entry_path(path, id, to, &target));
    TRY(file_rename(source.chars, target.chars));
    TRY(checkpoint_folder(path, id, &target));
    return file_sync(target.chars);
}

status checkpoint_commit(const char *path, checkpoint_id id, const manifest *stored)
{
    file_path file;
    TRY(entry_path(path, id, UNCOMMITTED, &file));
    buffer bytes = {0};
    size_t size;
    status result = manifest_encode(stored, &bytes, &size);
    if (result == STATUS_OK) result = file_write(file.chars, bytes.data, size);
    buffer_free(&bytes);
    return result == STATUS_OK ? rename_manifest(path, id, UNCOMMITTED, COMMITTED) : result;
}

static status sync_listed(void *folder, const char *name, file_digest digest)
{
    file_path file;
    struct stat info;
    TRY(path_format(&file, "%s/%s", (const char *)folder, name));
    if (stat(file.chars, &info) != 0)
        return missing_is_damage(file_error("look at", file.chars), file.chars);
    TRY(compare_digests(file.chars, (file_digest){(uint64_t)info.st_size, digest.crc}, digest));
    TRY(file_sync(file.chars));
    *strrchr(file.chars, '/') = '\0';
    return file_sync(file.chars);
}

status checkpoint_adopt(const char *path, const char *folder)
{
    uint64_t step;
    checkpoint_id id;
    file_path parent;
    file_path target;
    TRY(checkpoint_visit_files(folder, sync_listed, (void *)folder, &step));
    TRY(path_format(&parent, "%s/checkpoints", path));
    TRY(folder_create(parent.chars));
    TRY(next_id(path, step, &id));
    TRY(checkpoint_folder(path, id, &target));
    TRY(file_rename(folder, target.chars));
    return file_sync(parent.chars);
}

static status remove_shard(void *folder, const char *name)
{
    if (strcmp(name, UNCOMMITTED) == 0) return STATUS_OK;
    file_path entry;
    TRY(path_format(&entry, "%s/%s", (const char *)folder, name));
    return folder_remove(entry.chars);
}

/* The marker goes last, so that what a kill leaves is incomplete rather than damaged. */
static status remove_held(const char *path, checkpoint_id id, file_path *folder)
{
    bool committed;
    TRY(has_entry(path, id, COMMITTED, &committed));
    if (committed) TRY(rename_manifest(path, id, COMMITTED, UNCOMMITTED));
    TRY(folder_visit(folder->chars, remove_shard, folder->chars));
    TRY(file_sync(folder->chars));
    return folder_remove(folder->chars);
}

status checkpoint_remove(const char *path, checkpoint_id id)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    int hold;
    status result = take_hold(folder.chars, LOCK_EX | LOCK_NB, &hold)
                        ? remove_held(path, id, &folder)
                        : STATUS_OK;
    checkpoint_release_hold(&hold);
    return result;
}

status checkpoint_prune(const char *path, uint32_t keep)
{
    checkpoint_id *ids;
    size_t count;
    TRY(list_folders(path, &ids, &count));
    status result = STATUS_OK;
    /* Those that stay are moved to the end of the list, which has been dealt with. */
    for (size_t i = count, kept = 0; i-- > 0 && result == STATUS_OK;) {
        bool stays = false;
        result = is_committed(path, ids[i], &stays);
        for (size_t k = count - kept; k < count; k++) stays &= ids[k].step != ids[i].step;
        if (stays && kept < keep)
            ids[count - ++kept] = ids[i];
        else if (result == STATUS_OK)
            result = checkpoint_remove(path, ids[i]);
    }
    free(ids);
    return result;
}

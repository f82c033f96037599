#include "kvstore/checkpoint/checkpoint.h"

#include "kvstore/base/sort.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_NAME "%06" PRIu64 "-step-%" PRIu64

/* A trainer can prune the newest checkpoint between a reader's listing and its pin. */
enum { CHOOSE_ATTEMPTS = 100 };

static bool parse_folder_name(const char *name, size_t length, checkpoint_id *id)
{
    char *end, expected[64];
    *id = (checkpoint_id){strtoull(name, &end, 10), 0};
    if (strncmp(end, "-step-", 6) == 0) id->step = strtoull(end + 6, NULL, 10);
    int printed = snprintf(expected, sizeof expected, FOLDER_NAME, id->serial, id->step);
    return id->serial && (size_t)printed == length && memcmp(name, expected, length) == 0;
}

/* A path may have such a name too, but it has no shard of its own. */
static bool is_checkpoint_folder(const char *path, checkpoint_id *id)
{
    const char *end = path + strlen(path);
    while (end > path && end[-1] == '/') end--;
    const char *name = end;
    while (name > path && name[-1] != '/') name--;
    file_path shard;
    return parse_folder_name(name, (size_t)(end - name), id) &&
           path_format(&shard, "%s/" SHARD_FOLDER, path, 0) == STATUS_OK &&
           access(shard.chars, F_OK) == 0;
}

status checkpoint_folder(const char *path, checkpoint_id id, file_path *folder)
{
    if (is_checkpoint_folder(path, &(checkpoint_id){0})) return path_format(folder, "%s", path);
    return path_format(folder, "%s/checkpoints/" FOLDER_NAME, path, id.serial, id.step);
}

static status entry_path(const char *path, checkpoint_id id, const char *name, file_path *entry)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    return path_format(entry, "%s/%s", folder.chars, name);
}

status checkpoint_shard_folder(const char *path, checkpoint_id id, uint32_t rank, file_path *folder)
{
    char name[32];
    (void)snprintf(name, sizeof name, SHARD_FOLDER, rank);
    return entry_path(path, id, name, folder);
}

/* ---- Listing ---- */

static status has_entry(const char *path, checkpoint_id id, const char *name, bool *present)
{
    file_path entry;
    struct stat info;
    TRY(entry_path(path, id, name, &entry));
    *present = stat(entry.chars, &info) == 0;
    if (*present || errno == ENOENT || errno == ENOTDIR) return STATUS_OK;
    return file_error("look at", entry.chars);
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

static status add_folder(folder_list *found, checkpoint_id id)
{
    TRY(buffer_extend(&found->items, 2 * (found->count + 1) * sizeof(sort_item)));
    ((sort_item *)found->items.data)[found->count++] = (sort_item){id.serial, id.step};
    return STATUS_OK;
}

static status note_folder(void *found, const char *name)
{
    checkpoint_id id;
    return parse_folder_name(name, strlen(name), &id) ? add_folder(found, id) : STATUS_OK;
}

status checkpoint_list_all(const char *path, checkpoint_id **ids, size_t *count)
{
    file_path parent;
    TRY(path_format(&parent, "%s/checkpoints", path));
    folder_list found = {0};
    checkpoint_id only;
    status result = is_checkpoint_folder(path, &only)
                        ? add_folder(&found, only)
                        : folder_visit(parent.chars, note_folder, &found);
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
    TRY(checkpoint_list_all(path, ids, &folders));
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

static bool holds(const file_path *folder, const char *name)
{
    file_path entry;
    return path_format(&entry, "%s/%s", folder->chars, name) == STATUS_OK &&
           access(entry.chars, F_OK) == 0;
}

/* tbe/python/ebbkv/torch/_saved.py has the layout of a save. */
status checkpoint_resolve_path(const char *given, file_path *path)
{
    TRY(path_absolute(path, given));
    struct stat info;
    if (stat(path->chars, &info) == 0 && S_ISREG(info.st_mode))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%s is a file, and a path is a folder. If torch.save or Lightning wrote it, "
                    "load it into the model, and give the folder that ebbkv.torch.save then writes",
                    path->chars);
    if (!holds(path, "ebbkv/checkpoints") || !holds(path, ".metadata") || holds(path, "LOCK") ||
        holds(path, "checkpoints"))
        return STATUS_OK;
    file_path save = *path, second;
    checkpoint_id *ids;
    size_t count;
    TRY(path_format(&second, "%s/ebbkv-1", save.chars));
    TRY(checkpoint_list(second.chars, &ids, &count));
    free(ids);
    if (!count) return path_format(path, "%s/ebbkv", save.chars);
    return FAIL(STATUS_INVALID_ARGUMENT,
                "%s is the save of a model with several stores, and a path has one. Give each in "
                "turn: its folder ebbkv, which has the dense part too, then ebbkv-1, and so on",
                save.chars);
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

void checkpoint_unpin(int *pin)
{
    if (*pin == NO_PIN) return;
    flock(*pin, LOCK_UN); /* a forked child may share it */
    close(*pin);
    *pin = NO_PIN;
}

/* False if the opposite kind of pin is taken. Where the file system has no such locks, a reader
 * that loses the race gets an error for a missing file. */
static bool take_pin(const char *folder, int kind, int *pin)
{
    *pin = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *pin == NO_PIN || flock(*pin, kind) == 0 || errno != EWOULDBLOCK;
}

status checkpoint_pin(const char *path, checkpoint_id id, int *pin)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    bool committed = false;
    if (take_pin(folder.chars, LOCK_SH | LOCK_NB, pin)) {
        if (*pin == NO_PIN) return file_error("pin", folder.chars);
        TRY(is_committed(path, id, &committed));
    }
    return committed ? STATUS_OK : FAIL(STATUS_NOT_FOUND, "%s has been pruned", folder.chars);
}

status checkpoint_find(const char *path, const uint64_t *step, checkpoint_id *id, int *pin)
{
    for (int attempt = 0; attempt < CHOOSE_ATTEMPTS; attempt++) {
        TRY(find_checkpoint(path, step, id));
        if (!id->serial) return STATUS_OK;
        status result = checkpoint_pin(path, *id, pin);
        if (result != STATUS_NOT_FOUND) return result;
        checkpoint_unpin(pin);
        usleep(1000);
    }
    return FAIL(STATUS_IO_ERROR,
                "the checkpoints in %s keep being pruned before they can be opened", path);
}

/* ---- Writing ---- */

status checkpoint_lock_path(const char *path, writer_lock **lock)
{
    if (!is_checkpoint_folder(path, &(checkpoint_id){0})) return writer_lock_take(path, lock);
    return FAIL(STATUS_INVALID_ARGUMENT,
                "%s is one checkpoint's folder, which can only be read. Open it readonly, or give "
                "it to restore as the dir",
                path);
}

static status next_id(const char *path, uint64_t step, checkpoint_id *id)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list_all(path, &ids, &count));
    *id = (checkpoint_id){count ? ids[count - 1].serial + 1 : 1, step};
    free(ids);
    /* What a killed writer left may take the room that this one needs. */
    (void)checkpoint_remove_incomplete(path);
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

status checkpoint_move_in(const char *path, const char *folder, uint64_t step)
{
    checkpoint_id id;
    file_path parent;
    file_path target;
    TRY(path_format(&parent, "%s/checkpoints", path));
    TRY(folder_create(parent.chars));
    TRY(next_id(path, step, &id));
    TRY(checkpoint_folder(path, id, &target));
    TRY(file_rename(folder, target.chars));
    return file_sync(parent.chars);
}

/* ---- Removing ---- */

/* Names that a checkpoint has in one of its folders, as patterns that end with NULL. */
typedef struct own_names {
    const char *folder;
    const char *const *patterns;
    bool *has_shards; /* set if a shard's folder holds some other file, and so stays */
} own_names;

static const char *const SHARD_FILES[] = {"SHARD", "CURRENT", "MANIFEST-+([0-9])", "+([0-9]).sst",
                                          NULL};
static const char *const ATTACHED_FILES[] = {"[!.]*", NULL};
static const char *const MARKS[] = {PULLED, PULLED_DRAFT, NULL};

static status remove_own_file(void *context, const char *name)
{
    const own_names *own = context;
    file_path file;
    TRY(path_format(&file, "%s/%s", own->folder, name));
    for (const char *const *pattern = own->patterns; *pattern; pattern++)
        if (fnmatch(*pattern, name, FNM_EXTMATCH) == 0) return file_remove(file.chars);
    return STATUS_OK;
}

static status remove_if_empty(const char *folder, bool *stays)
{
    if (rmdir(folder) == 0 || errno == ENOENT) return STATUS_OK;
    *stays = true;
    return errno == ENOTEMPTY || errno == EEXIST ? STATUS_OK : file_error("remove", folder);
}

static status remove_own_entry(void *context, const char *name)
{
    const own_names *own = context;
    bool is_shard = fnmatch("rank-+([0-9])", name, FNM_EXTMATCH) == 0;
    if (!is_shard && strcmp(name, ATTACHED_FOLDER) != 0) return remove_own_file(context, name);
    file_path folder;
    struct stat info;
    TRY(path_format(&folder, "%s/%s", own->folder, name));
    if (lstat(folder.chars, &info) != 0) return file_error("look at", folder.chars);
    *own->has_shards |= !S_ISDIR(info.st_mode);
    if (!S_ISDIR(info.st_mode)) return STATUS_OK;
    own_names files = {folder.chars, is_shard ? SHARD_FILES : ATTACHED_FILES, NULL};
    TRY(folder_visit(folder.chars, remove_own_file, &files));
    return remove_if_empty(folder.chars, own->has_shards);
}

/* A folder with neither manifest is not known to be a checkpoint's, so it goes only if it is empty.
 * The marker goes last, so that what a kill leaves is incomplete rather than damaged. */
static status remove_locked(const char *path, checkpoint_id id, const char *folder)
{
    bool committed, marked, stays = false;
    TRY(has_entry(path, id, COMMITTED, &committed));
    if (committed) TRY(rename_manifest(path, id, COMMITTED, UNCOMMITTED));
    TRY(has_entry(path, id, UNCOMMITTED, &marked));
    if (marked) {
        file_path marker;
        TRY(entry_path(path, id, UNCOMMITTED, &marker));
        TRY(folder_visit(folder, remove_own_entry, &(own_names){folder, MARKS, &stays}));
        if (stays) return STATUS_OK;
        TRY(file_sync(folder));
        TRY(file_remove(marker.chars));
    }
    return remove_if_empty(folder, &stays);
}

status checkpoint_remove(const char *path, checkpoint_id id)
{
    file_path folder;
    struct stat info;
    TRY(checkpoint_folder(path, id, &folder));
    if (lstat(folder.chars, &info) == 0 && !S_ISDIR(info.st_mode)) return STATUS_OK;
    int pin;
    status result = take_pin(folder.chars, LOCK_EX | LOCK_NB, &pin)
                        ? remove_locked(path, id, folder.chars)
                        : STATUS_OK;
    checkpoint_unpin(&pin);
    return result;
}

status checkpoint_remove_incomplete(const char *path)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list_all(path, &ids, &count));
    status result = STATUS_OK;
    for (size_t i = 0; i < count && result == STATUS_OK; i++) {
        bool committed = true;
        result = is_committed(path, ids[i], &committed);
        if (result == STATUS_OK && !committed) result = checkpoint_remove(path, ids[i]);
    }
    free(ids);
    return result;
}

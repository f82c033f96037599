#include "kvstore/checkpoint/checkpoint.h"

#include "kvstore/base/sort.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_NAME "%06" PRIu64 "-step-%" PRIu64

/* A trainer can prune the newest checkpoint between a reader's listing and its pin. */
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

status checkpoint_shard_folder(const char *path, checkpoint_id id, uint32_t rank, file_path *folder)
{
    return path_format(folder, "%s/checkpoints/" FOLDER_NAME "/" SHARD_FOLDER, path, id.serial,
                       id.step, rank);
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

status checkpoint_list_all(const char *path, checkpoint_id **ids, size_t *count)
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
    if (take_pin(folder.chars, LOCK_SH | LOCK_NB, pin) && *pin != NO_PIN) return STATUS_OK;
    return file_error("pin", folder.chars);
}

status checkpoint_find(const char *path, const uint64_t *step, checkpoint_id *id, int *pin)
{
    for (int attempt = 0; attempt < CHOOSE_ATTEMPTS; attempt++) {
        file_path folder;
        TRY(find_checkpoint(path, step, id));
        if (!id->serial) return STATUS_OK;
        TRY(checkpoint_folder(path, *id, &folder));
        bool committed = false;
        if (take_pin(folder.chars, LOCK_SH | LOCK_NB, pin))
            TRY(is_committed(path, *id, &committed));
        if (committed) return STATUS_OK;
        checkpoint_unpin(pin);
        usleep(1000);
    }
    return FAIL(STATUS_IO_ERROR,
                "the checkpoints in %s keep being pruned before they can be opened", path);
}

/* ---- Writing ---- */

static status next_id(const char *path, uint64_t step, checkpoint_id *id)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list_all(path, &ids, &count));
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

static status remove_shard(void *folder, const char *name)
{
    if (strcmp(name, UNCOMMITTED) == 0) return STATUS_OK;
    file_path entry;
    TRY(path_format(&entry, "%s/%s", (const char *)folder, name));
    return folder_remove(entry.chars);
}

/* The marker goes last, so that what a kill leaves is incomplete rather than damaged. */
static status remove_locked(const char *path, checkpoint_id id, file_path *folder)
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
    int pin;
    status result = take_pin(folder.chars, LOCK_EX | LOCK_NB, &pin)
                        ? remove_locked(path, id, &folder)
                        : STATUS_OK;
    checkpoint_unpin(&pin);
    return result;
}

status checkpoint_list_surplus(const char *path, uint32_t keep, uint64_t pending,
                               checkpoint_id **ids, size_t *count)
{
    size_t folders, kept = 0;
    TRY(checkpoint_list_all(path, ids, &folders));
    checkpoint_id *all = *ids;
    status result = STATUS_OK;
    /* Those that stay are swapped to the end of the list. */
    for (size_t i = folders; i-- > 0 && result == STATUS_OK;) {
        bool stays = all[i].serial == pending;
        if (!stays) result = is_committed(path, all[i], &stays);
        for (size_t k = folders - kept; k < folders; k++) stays &= all[k].step != all[i].step;
        if (!stays || kept == keep) continue;
        checkpoint_id staying = all[i];
        all[i] = all[folders - ++kept];
        all[folders - kept] = staying;
    }
    *count = folders - kept;
    if (result != STATUS_OK) free(all);
    return result;
}

status checkpoint_prune(const char *path, uint32_t keep)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list_surplus(path, keep, 0, &ids, &count));
    status result = STATUS_OK;
    while (count && result == STATUS_OK) result = checkpoint_remove(path, ids[--count]);
    free(ids);
    return result;
}

/* Copying checkpoints between paths. */
#include "kvstore/base/crc32c.h"
#include "kvstore/base/folders.h"
#include "kvstore/base/json.h"
#include "kvstore/checkpoint/contents.h"
#include "tbe/api/call.h"

#include <stdlib.h>

struct ebb_path {
    file_path name;
    writer_lock *lock; /* NULL unless it is the writer */
    int pin;
};

ebb_status ebb_path_open(const char *path, bool writer, ebb_path **opened)
{
    API_TRY(require(opened, "opened"));
    *opened = NULL;
    API_TRY(require(path, "path"));
    ebb_path *made;
    API_TRY(ALLOC(made, 1));
    made->pin = NO_PIN;
    status result = path_absolute(&made->name, path);
    if (result == STATUS_OK && writer) result = writer_lock_take(made->name.chars, &made->lock);
    if (result == STATUS_OK)
        *opened = made;
    else
        free(made);
    return (ebb_status)result;
}

void ebb_path_close(ebb_path *path)
{
    if (!path) return;
    checkpoint_unpin(&path->pin);
    writer_lock_release(path->lock);
    free(path);
}

ebb_status ebb_path_hold(ebb_path *path, const uint64_t *step, char **folder)
{
    API_TRY(require(folder, "folder"));
    *folder = NULL;
    API_TRY(require(path, "path"));
    checkpoint_id id;
    file_path held;
    checkpoint_unpin(&path->pin);
    API_TRY(checkpoint_find(path->name.chars, step, &id, &path->pin));
    if (!id.serial)
        return (ebb_status)FAIL(STATUS_NOT_FOUND, "%s has no checkpoint", path->name.chars);
    API_TRY(checkpoint_folder(path->name.chars, id, &held));
    return (ebb_status)alloc_string(folder, held.chars);
}

ebb_status ebb_path_add(ebb_path *path, const char *folder, uint32_t keep)
{
    API_TRY(require(path, "path"));
    if (!path->lock)
        return (ebb_status)FAIL(STATUS_BAD_STATE, "only a writer can add a checkpoint to %s",
                                path->name.chars);
    if (!keep) return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "keep must be at least 1");
    if (folder) API_TRY(checkpoint_adopt(path->name.chars, folder));
    return (ebb_status)checkpoint_prune(path->name.chars, keep);
}

static status write_file(void *json, const char *name, file_digest digest)
{
    json_open(json, name, JSON_ARRAY);
    json_count(json, NULL, digest.size);
    json_count(json, NULL, digest.crc);
    json_close(json);
    return STATUS_OK;
}

ebb_status ebb_checkpoint_files(const char *folder, char **json)
{
    API_TRY(require(json, "json"));
    *json = NULL;
    API_TRY(require(folder, "folder"));
    json_writer listing = {0};
    uint64_t step;
    json_open(&listing, NULL, JSON_OBJECT);
    json_open(&listing, "files", JSON_OBJECT);
    status result = checkpoint_visit_files(folder, write_file, &listing, &step);
    if (result != STATUS_OK) {
        buffer_free(&listing.out.bytes);
        return (ebb_status)result;
    }
    json_close(&listing);
    json_count(&listing, "step", step);
    json_close(&listing);
    return (ebb_status)text_finish(&listing.out, json);
}

uint32_t ebb_checksum(uint32_t so_far, const void *bytes, size_t count)
{
    return crc32c(so_far, bytes, count);
}

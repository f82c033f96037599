/* Copying and converting checkpoints between paths. */
#include "kvstore/base/crc32c.h"
#include "kvstore/base/json.h"
#include "kvstore/checkpoint/contents.h"
#include "kvstore/checkpoint/prune.h"
#include "tbe/api/call.h"
#include "tbe/checkpoint/convert.h"

#include <inttypes.h>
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
    status result = checkpoint_resolve_path(path, &made->name);
    if (result == STATUS_OK && writer) result = checkpoint_lock_path(made->name.chars, &made->lock);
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

static bool was_pulled(const prune_record *record)
{
    return record->is_pulled;
}

static bool was_trained_here(const prune_record *record)
{
    return record->keep && !record->is_pulled && !record->is_converted;
}

/* The serial is 0 if there is none. */
static status find_newest(const char *path, bool (*fits)(const prune_record *), checkpoint_id *id,
                          prune_record *record)
{
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list(path, &ids, &count));
    *id = (checkpoint_id){0};
    status result = STATUS_OK;
    while (count && result == STATUS_OK && !id->serial) {
        result = checkpoint_read_record(path, ids[--count], record);
        if (fits(record)) *id = ids[count];
    }
    free(ids);
    return result;
}

/* The newest checkpoint that was pulled holds the count, so a new count must reach it. */
static status record_count(const char *path, uint32_t keep)
{
    checkpoint_id id;
    prune_record record;
    file_path folder;
    TRY(find_newest(path, was_pulled, &id, &record));
    if (!id.serial || record.keep == keep) return STATUS_OK;
    TRY(checkpoint_folder(path, id, &folder));
    return checkpoint_mark_pulled(folder.chars, keep);
}

static status skip_file(void *context, const char *name, file_digest digest)
{
    (void)context, (void)name, (void)digest;
    return STATUS_OK;
}

/* A trainer resumes from the newest checkpoint, so only a backup of its own may become that. */
static status check_hides_nothing(const char *path, const char *folder)
{
    checkpoint_id id;
    prune_record trained;
    TRY(find_newest(path, was_trained_here, &id, &trained));
    if (!id.serial) return STATUS_OK;
    manifest added;
    status result = checkpoint_visit_files(folder, skip_file, NULL, &added);
    bool is_foreign =
        lineage_is_known(&added.lineage) && !lineages_match(&added.lineage, &trained.lineage);
    if (result == STATUS_OK && (is_foreign || added.conversion))
        result =
            FAIL(STATUS_INCOMPATIBLE,
                 "%s is a trainer's path, whose checkpoint of step %" PRIu64 " would be "
                 "hidden by %s. Pull into another folder: this one takes only the "
                 "trainer's own backups",
                 path, id.step, is_foreign ? "one of another store" : "a copy that `convert` made");
    manifest_free(&added);
    return result;
}

ebb_status ebb_path_add(ebb_path *path, const char *folder, uint32_t keep)
{
    API_TRY(require(path, "path"));
    if (!path->lock)
        return (ebb_status)FAIL(STATUS_BAD_STATE, "only a writer can add a checkpoint to %s",
                                path->name.chars);
    const char *name = path->name.chars;
    path_rule rule = {.is_pull = true, .keep = keep};
    API_TRY(path_rule_complete(name, &rule));
    if (folder) {
        API_TRY(check_hides_nothing(name, folder));
        API_TRY(checkpoint_mark_pulled(folder, rule.keep));
        API_TRY(checkpoint_adopt(name, folder));
    }
    API_TRY(checkpoint_prune(name, &rule));
    return folder ? EBB_OK : (ebb_status)record_count(name, rule.keep);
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
    manifest stored;
    json_open(&listing, NULL, JSON_OBJECT);
    json_open(&listing, "files", JSON_OBJECT);
    status result = checkpoint_visit_files(folder, write_file, &listing, &stored);
    json_close(&listing);
    json_count(&listing, "step", stored.step);
    json_count(&listing, "origin", result == STATUS_OK ? manifest_origin(&stored) : 0);
    json_open(&listing, "tables", JSON_OBJECT);
    for (uint32_t i = 0; result == STATUS_OK && i < stored.table_count; i++)
        json_count(&listing, stored.tables[i].name, stored.tables[i].shape.dim);
    json_close(&listing);
    json_string(&listing, "lineage",
                lineage_is_known(&stored.lineage) ? lineage_print(&stored.lineage).chars : NULL);
    json_close(&listing);
    manifest_free(&stored);
    if (result != STATUS_OK) {
        buffer_free(&listing.out.bytes);
        return (ebb_status)result;
    }
    return (ebb_status)text_finish(&listing.out, json);
}

ebb_status ebb_convert(const char *source, const char *dest, const ebb_convert_options *options,
                       ebb_converted *converted)
{
    ebb_convert_options wanted = {0};
    ebb_converted done = {0};
    API_TRY(require(source, "source"));
    API_TRY(require(dest, "dest"));
    if (options) API_TRY(IMPORT(&wanted, options, "options"));
    if (converted) API_TRY(EXPORT(converted, &done, "converted"));
    API_TRY(checkpoint_convert(source, dest, &wanted, &done));
    return converted ? (ebb_status)EXPORT(converted, &done, "converted") : EBB_OK;
}

uint32_t ebb_checksum(uint32_t so_far, const void *bytes, size_t count)
{
    return crc32c(so_far, bytes, count);
}

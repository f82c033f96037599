#include "kvstore/checkpoint/contents.h"

#include "kvstore/base/crc32c.h"
#include "kvstore/base/sort.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_MANIFEST_BYTES (256 * MIB)

static status shard_path(const char *path, checkpoint_id id, uint32_t rank, const char *name,
                         file_path *entry)
{
    file_path folder;
    TRY(checkpoint_shard_folder(path, id, rank, &folder));
    return path_format(entry, "%s/%s", folder.chars, name);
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
    if (result == STATUS_OK && stored->version != shard->version)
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

static status visit_attached(const manifest *stored, file_visitor *visit, void *context)
{
    for (const stored_file *file = stored->attached;
         file < stored->attached + stored->attached_count; file++) {
        file_path name;
        TRY(path_format(&name, ATTACHED_FOLDER "/%s", file->name));
        TRY(visit(context, name.chars, file->digest));
    }
    return STATUS_OK;
}

status checkpoint_visit_files(const char *folder, file_visitor *visit, void *context,
                              manifest *stored)
{
    *stored = (manifest){0};
    file_digest digest;
    TRY(read_manifest(folder, stored, &digest));
    TRY(visit(context, COMMITTED, digest));
    status result = visit_attached(stored, visit, context);
    for (uint32_t rank = 0; result == STATUS_OK && rank < stored->ranks; rank++) {
        shard_manifest shard = {0};
        result = read_shard(folder, stored, rank, &shard);
        if (result == STATUS_OK)
            result = visit_shard(&shard, rank, stored->shards[rank], visit, context);
        shard_manifest_free(&shard);
    }
    return result;
}

status checkpoint_verify_file(const char *file, file_digest expected)
{
    file_digest found;
    TRY(missing_is_damage(file_measure(file, &found), file));
    return compare_digests(file, found, expected);
}

status checkpoint_verify_shard(const char *path, checkpoint_id id, uint32_t rank,
                               shard_manifest *shard, const shard_manifest *known)
{
    for (stored_file *listed = shard->files; listed < shard->files + shard->file_count; listed++) {
        file_path file;
        struct stat info;
        TRY(shard_path(path, id, rank, listed->name, &file));
        if (stat(file.chars, &info) != 0)
            return missing_is_damage(file_error("look at", file.chars), file.chars);
        const stored_file *checked =
            known && is_table_file(listed->name) ? shard_manifest_find(known, listed->name) : NULL;
        if (!checked || checked->device != info.st_dev || checked->inode != info.st_ino ||
            !digests_match(checked->digest, listed->digest))
            TRY(checkpoint_verify_file(file.chars, listed->digest));
        listed->device = info.st_dev;
        listed->inode = info.st_ino;
    }
    return STATUS_OK;
}

static status verify_attached(void *folder, const char *name, file_digest digest)
{
    file_path file;
    TRY(path_format(&file, "%s/%s", (const char *)folder, name));
    return checkpoint_verify_file(file.chars, digest);
}

status checkpoint_verify_attached(const char *path, checkpoint_id id, const manifest *stored)
{
    file_path folder;
    TRY(checkpoint_folder(path, id, &folder));
    return visit_attached(stored, verify_attached, folder.chars);
}

status checkpoint_verify(const char *path, checkpoint_id id)
{
    manifest stored;
    status result = checkpoint_read_manifest(path, id, &stored);
    if (result == STATUS_OK) result = checkpoint_verify_attached(path, id, &stored);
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
    size_t whole = count, later = count;
    while (whole && (ids[whole - 1].serial >= id.serial ||
                     checkpoint_verify(path, ids[whole - 1]) != STATUS_OK))
        whole--;
    /* A step names the last checkpoint that was written at it. */
    while (whole && ids[later - 1].step != ids[whole - 1].step) later--;
    file_path folder;
    if (!whole)
        status_set_message("%s. No older checkpoint is whole", damage.message);
    else if (later == whole || checkpoint_folder(path, ids[later - 1], &folder) != STATUS_OK)
        status_set_message("%s. The checkpoint at step %" PRIu64 " is still whole: open that step",
                           damage.message, ids[whole - 1].step);
    else
        status_set_message("%s. An earlier checkpoint at step %" PRIu64
                           " is still whole: move %s out of the path, and open that step",
                           damage.message, ids[whole - 1].step, folder.chars);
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
        if (!is_table_file(listed->name) || link(from.chars, to.chars) != 0)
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
    TRY(checkpoint_list_all(path, &ids, &count));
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

stored_shard checkpoint_stored_shard(const manifest *stored, uint32_t rank,
                                     const shard_manifest *shard, const char *folder)
{
    return (stored_shard){
        folder,      manifest_range(stored, rank), stored->version, shard->files, shard->file_count,
        shard->rules};
}

/* ---- Writing ---- */

typedef struct shard_writer {
    const shard_target *target;
    failure damage;
} shard_writer;

/* Whether checkpoint `id` has this very file, so that any damage to it is in both. */
static bool is_shared_with(const shard_target *target, checkpoint_id id, const char *name,
                           const struct stat *own)
{
    file_path other;
    struct stat info;
    return shard_path(target->path, id, target->rank, name, &other) == STATUS_OK &&
           stat(other.chars, &info) == 0 && info.st_dev == own->st_dev &&
           info.st_ino == own->st_ino;
}

static status place_file(const shard_target *target, data_file *file, const stored_file *listed,
                         const char *to)
{
    if (target->links && data_file_link(file, to)) {
        if (target->ancestor) data_file_mark_shared(file);
        return STATUS_OK;
    }
    /* Scratch is on another file system, but the last checkpoint may have this file. */
    const shard_ancestor *ancestor = target->ancestor;
    const stored_file *known =
        ancestor ? shard_manifest_find(&ancestor->shard, listed->name) : NULL;
    if (known && digests_match(known->digest, listed->digest)) {
        file_path earlier;
        TRY(shard_path(target->path, ancestor->id, target->rank, listed->name, &earlier));
        if (link(earlier.chars, to) == 0) return STATUS_OK;
    }
    return data_file_copy(file, to);
}

static status bring_over(shard_writer *writer, data_file *file, const stored_file *listed)
{
    const shard_target *target = writer->target;
    file_path to;
    struct stat info;
    TRY(shard_path(target->path, target->id, target->rank, listed->name, &to));
    TRY(place_file(target, file, listed, to.chars));
    if (stat(to.chars, &info) != 0) return file_error("look at", to.chars);
    bool is_known =
        target->ancestor && is_shared_with(target, target->ancestor->id, listed->name, &info);
    if (!is_known) TRY(file_sync(to.chars));
    for (size_t i = 0; i < target->pruned_count && is_known; i++)
        is_known = is_shared_with(target, target->pruned[i], listed->name, &info);
    file_digest found = listed->digest;
    if (!is_known) TRY(file_measure(to.chars, &found));
    if (!digests_match(found, listed->digest))
        failure_capture(&writer->damage, data_file_damaged(file, "its checksum does not match"));
    return STATUS_OK;
}

static status add_files(shard_writer *writer, const view_contents *contents, const char *folder,
                        shard_manifest *shard)
{
    TRY(ALLOC(shard->files, contents->file_count + LISTING_FILES));
    shard->file_count = (uint32_t)contents->file_count + LISTING_FILES;
    for (size_t i = 0; i < contents->file_count; i++) {
        TRY(data_file_describe(contents->files[i], &shard->files[i]));
        TRY(bring_over(writer, contents->files[i], &shard->files[i]));
    }
    TRY(failure_raise(&writer->damage));
    TRY(files_write_database(contents->files, contents->file_count, folder,
                             shard->files + contents->file_count));
    stored_files_sort(shard->files, shard->file_count);
    return STATUS_OK;
}

static status check_visible(const shard_target *target)
{
    file_path folder;
    file_path marker;
    struct stat info;
    TRY(checkpoint_folder(target->path, target->id, &folder));
    TRY(path_format(&marker, "%s/" UNCOMMITTED, folder.chars));
    if (stat(marker.chars, &info) == 0) return STATUS_OK;
    return FAIL(STATUS_IO_ERROR, "rank %u cannot see %s: %s. All ranks must share the path",
                target->rank, marker.chars, strerror(errno));
}

status checkpoint_write_shard(const shard_target *target, const view_contents *contents,
                              shard_manifest *shard, file_digest *digest)
{
    file_path folder;
    file_path file;
    shard_writer writer = {.target = target};
    TRY(check_visible(target));
    TRY(checkpoint_shard_folder(target->path, target->id, target->rank, &folder));
    TRY(path_format(&file, "%s/SHARD", folder.chars));
    TRY(folder_create(folder.chars));
    TRY(add_files(&writer, contents, folder.chars, shard));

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

static status secure_file(void *folder, const char *name, file_digest digest)
{
    file_path file;
    TRY(path_format(&file, "%s/%s", (const char *)folder, name));
    /* The manifests have been checked as they were read. */
    bool is_manifest = strcmp(name, COMMITTED) == 0 || fnmatch("rank-*/SHARD", name, 0) == 0;
    if (!is_manifest) TRY(checkpoint_verify_file(file.chars, digest));
    TRY(file_sync(file.chars));
    *strrchr(file.chars, '/') = '\0';
    return file_sync(file.chars);
}

status checkpoint_adopt(const char *path, const char *folder)
{
    manifest stored;
    status result = checkpoint_visit_files(folder, secure_file, (void *)folder, &stored);
    if (result == STATUS_OK) result = checkpoint_move_in(path, folder, stored.step);
    manifest_free(&stored);
    return result;
}

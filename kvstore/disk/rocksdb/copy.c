#include "kvstore/disk/rocksdb/copy.h"

#include "kvstore/base/arith.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

status folder_has_links(const char *folder, bool *has_links)
{
    file_path file, probe;
    TRY(path_format(&file, "%s/CURRENT", folder));
    TRY(path_format(&probe, "%s/probe", folder));
    *has_links = link(file.chars, probe.chars) == 0;
    if (*has_links) return folder_remove(probe.chars);
    bool is_lasting = errno == EPERM || errno == ENOSYS || errno == ENOTSUP || errno == EXDEV ||
                      errno == EACCES || errno == EMLINK;
    return is_lasting ? STATUS_OK : file_error("link", file.chars);
}

status manifest_take_mark(const char *folder, manifest_mark *mark)
{
    file_path file;
    TRY(path_format(&file, "%s/CURRENT", folder));
    manifest_mark found = {0};
    buffer line = {0};
    size_t size;
    status result = file_read(file.chars, sizeof found.name, &line, &size);
    if (result == STATUS_OK && size) memcpy(found.name, line.data, size - 1);
    buffer_free(&line);
    TRY(result);
    struct stat info;
    TRY(path_format(&file, "%s/%s", folder, found.name));
    if (stat(file.chars, &info) != 0) return file_error("look at", file.chars);
    found.bytes = (uint64_t)info.st_size;
    *mark = found;
    return STATUS_OK;
}

static status copy_named(const char *from, const char *to, const char *name, file_path *copy)
{
    file_path original;
    TRY(path_format(&original, "%s/%s", from, name));
    TRY(path_format(copy, "%s/%s", to, name));
    return file_copy(original.chars, copy->chars);
}

status database_copy(const instance *source, const char *from, const manifest_mark *mark,
                     const char *to)
{
    file_path file;
    TRY(folder_create(to));
    const rocksdb_livefiles_t *files = rocksdb_livefiles(source->rocks);
    status result = STATUS_OK;
    for (int i = 0; i < rocksdb_livefiles_count(files) && result == STATUS_OK; i++)
        result = copy_named(from, to, rocksdb_livefiles_name(files, i), &file);
    rocksdb_livefiles_destroy(files);
    TRY(result);
    TRY(copy_named(from, to, mark->name, &file));
    if (truncate(file.chars, (off_t)mark->bytes) != 0) return file_error("truncate", file.chars);
    char line[sizeof mark->name + 1];
    TRY(path_format(&file, "%s/CURRENT", to));
    return file_write(file.chars, line, (size_t)snprintf(line, sizeof line, "%s\n", mark->name));
}

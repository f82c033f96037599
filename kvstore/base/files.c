#include "kvstore/base/files.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/crc32c.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK_BYTES = 256 * 1024, NO_FILE = -1 };

status path_format(file_path *path, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path->chars, sizeof path->chars, format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof path->chars)
        return FAIL(STATUS_INVALID_ARGUMENT, "the path %.200s... is too long", path->chars);
    return STATUS_OK;
}

status path_check_local(const char *given)
{
    /* One slash is enough, as Python's pathlib drops the second. */
    size_t first_name = strcspn(given, "/");
    if (first_name && given[first_name] && given[first_name - 1] == ':')
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "%.*s/... is a URL, but a local path is needed. Python's ebbkv.push and "
                    "ebbkv.pull move checkpoints between the two",
                    (int)MIN(first_name, 64), given);
    return STATUS_OK;
}

status path_absolute(file_path *path, const char *given)
{
    if (!given[0]) return FAIL(STATUS_INVALID_ARGUMENT, "a path is empty");
    TRY(path_check_local(given));
    if (given[0] == '/') return path_format(path, "%s", given);
    file_path current;
    if (!getcwd(current.chars, sizeof current.chars))
        return file_error("find", "the working directory");
    return path_format(path, "%s/%s", current.chars, given);
}

const char *temporary_folder(void)
{
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

status file_error(const char *verb, const char *path)
{
    status code = errno == ENOENT ? STATUS_NOT_FOUND : STATUS_IO_ERROR;
    return FAIL(code, "cannot %s %s: %s", verb, path, strerror(errno));
}

static status open_to_read(const char *path, int *file)
{
    *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return *file < 0 ? file_error("open", path) : STATUS_OK;
}

typedef status (*chunk_sink)(void *context, const void *bytes, size_t count);

static status stream_file(const char *path, chunk_sink sink, void *context)
{
    int file;
    TRY(open_to_read(path, &file));
    buffer chunk = {0};
    status result = buffer_reserve(&chunk, CHUNK_BYTES);
    while (result == STATUS_OK) {
        ssize_t count = read(file, chunk.data, CHUNK_BYTES);
        if (count == 0) break;
        if (count > 0)
            result = sink(context, chunk.data, (size_t)count);
        else if (errno != EINTR)
            result = file_error("read", path);
    }
    buffer_free(&chunk);
    close(file);
    return result;
}

void digest_add(file_digest *digest, const void *bytes, size_t count)
{
    digest->size += count;
    digest->crc = crc32c(digest->crc, bytes, count);
}

static status digest_chunk(void *digest, const void *bytes, size_t count)
{
    digest_add(digest, bytes, count);
    return STATUS_OK;
}

status file_measure(const char *path, file_digest *digest)
{
    *digest = (file_digest){0};
    return stream_file(path, digest_chunk, digest);
}

typedef struct collector {
    const char *path;
    buffer *contents;
    size_t size;
    size_t limit;
} collector;

static status collect_chunk(void *context, const void *bytes, size_t count)
{
    collector *into = context;
    if (count > into->limit - into->size)
        return FAIL(STATUS_CORRUPT, "%s is longer than %zu bytes", into->path, into->limit);
    TRY(buffer_extend(into->contents, into->size + count));
    memcpy((char *)into->contents->data + into->size, bytes, count);
    into->size += count;
    return STATUS_OK;
}

status file_read(const char *path, size_t size_limit, buffer *contents, size_t *size)
{
    collector into = {path, contents, 0, size_limit};
    status result = stream_file(path, collect_chunk, &into);
    *size = into.size;
    return result;
}

typedef struct new_file {
    const char *path;
    int file;
} new_file;

static status create_file(const char *path, new_file *out)
{
    *out = (new_file){path, open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)};
    return out->file < 0 ? file_error("create", path) : STATUS_OK;
}

status file_append(int file, const char *path, const void *bytes, size_t count)
{
    for (size_t done = 0; done < count;) {
        ssize_t written = write(file, (const char *)bytes + done, count - done);
        if (written < 0 && errno != EINTR) return file_error("write", path);
        if (written > 0) done += (size_t)written;
    }
    return STATUS_OK;
}

static status write_chunk(void *context, const void *bytes, size_t count)
{
    const new_file *out = context;
    return file_append(out->file, out->path, bytes, count);
}

static status finish_file(const new_file *out, status result)
{
    if (result == STATUS_OK && fsync(out->file) != 0) result = file_error("sync", out->path);
    if (close(out->file) != 0 && result == STATUS_OK) result = file_error("write", out->path);
    return result;
}

status file_write(const char *path, const void *bytes, size_t count)
{
    new_file out;
    TRY(create_file(path, &out));
    return finish_file(&out, write_chunk(&out, bytes, count));
}

status file_copy(const char *from, const char *to)
{
    new_file out;
    TRY(create_file(to, &out));
    return finish_file(&out, stream_file(from, write_chunk, &out));
}

status file_copy_open(int file, const char *from, const char *to)
{
    /* Opened anew, since the descriptor may be for direct reads. */
    file_path same;
    TRY(path_format(&same, "/proc/self/fd/%d", file));
    status result = file_copy(same.chars, to);
    return result == STATUS_OK ? result : FAIL(result, "copying %s: %s", from, status_message());
}

status file_sync(const char *path)
{
    new_file existing = {path, NO_FILE};
    TRY(open_to_read(path, &existing.file));
    return finish_file(&existing, STATUS_OK);
}

status file_rename(const char *from, const char *to)
{
    return rename(from, to) == 0 ? STATUS_OK : file_error("rename", from);
}

status file_remove(const char *path)
{
    return remove(path) == 0 || errno == ENOENT ? STATUS_OK : file_error("remove", path);
}

static status create_one_folder(const char *path)
{
    struct stat info;
    if (stat(path, &info) == 0 && S_ISDIR(info.st_mode)) return STATUS_OK;
    if (mkdir(path, 0777) != 0) {
        /* Another rank may have been faster. */
        if (errno == EEXIST && stat(path, &info) == 0 && S_ISDIR(info.st_mode)) return STATUS_OK;
        return FAIL(STATUS_IO_ERROR, "cannot create the folder %s: %s", path,
                    strerror(errno == EEXIST ? ENOTDIR : errno));
    }
    file_path parent;
    TRY(path_format(&parent, "%s/..", path));
    return file_sync(parent.chars);
}

status folder_create(const char *path)
{
    file_path prefix;
    TRY(path_format(&prefix, "%s/", path));
    for (char *slash = prefix.chars; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        TRY(create_one_folder(prefix.chars));
        *slash = '/';
    }
    return STATUS_OK;
}

status folder_visit(const char *path, status (*visit)(void *context, const char *name),
                    void *context)
{
    DIR *folder = opendir(path);
    if (!folder) return errno == ENOENT ? STATUS_OK : file_error("list", path);
    status result = STATUS_OK;
    while (result == STATUS_OK) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry) {
            if (errno) result = file_error("list", path);
            break;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            result = visit(context, entry->d_name);
    }
    closedir(folder);
    return result;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

status folder_remove(const char *path)
{
    if (nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0 || errno == ENOENT) return STATUS_OK;
    return file_error("remove", path);
}

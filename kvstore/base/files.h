/* File operations. Errors name the file and the cause. */
#pragma once

#include "kvstore/base/alloc.h"

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct file_path {
    char chars[PATH_MAX];
} file_path;

status path_format(file_path *path, const char *format, ...) PRINTF_LIKE(2);

/* Refuses a URL, of which the message has only the scheme: the rest may hold a password. */
status path_check_local(const char *given);

/* The absolute form of `given`, which stays right if the process changes its working directory. It
 * refuses a URL. */
status path_absolute(file_path *path, const char *given);

/* TMPDIR, or else /tmp. */
const char *temporary_folder(void);

/* Fails with errno's text: "cannot VERB PATH: ...". A missing file is STATUS_NOT_FOUND. */
status file_error(const char *verb, const char *path);

typedef struct file_digest {
    uint64_t size;
    uint32_t crc;
} file_digest;

void digest_add(file_digest *digest, const void *bytes, size_t count);

static inline bool digests_match(file_digest one, file_digest other)
{
    return one.size == other.size && one.crc == other.crc;
}

status file_measure(const char *path, file_digest *digest);
status file_read(const char *path, size_t size_limit, buffer *contents, size_t *size);

/* These three create a file, and sync it. */
status file_write(const char *path, const void *bytes, size_t count);
status file_copy(const char *from, const char *to);

/* Copies from an open file, which may have been deleted. `from` is for messages. */
status file_copy_open(int file, const char *from, const char *to);

/* Writes to an open file. `path` is for messages. */
status file_append(int file, const char *path, const void *bytes, size_t count);

/* Both take a file or a folder. */
status file_sync(const char *path);
status file_rename(const char *from, const char *to);

/* A missing file is no error. */
status file_remove(const char *path);

/* Creates any missing parents too, and syncs each new entry. */
status folder_create(const char *path);

/* Calls `visit` with the name of each entry. A missing folder has none. */
status folder_visit(const char *path, status (*visit)(void *context, const char *name),
                    void *context);

/* Removes a folder with all in it. A missing one is no error. */
status folder_remove(const char *path);

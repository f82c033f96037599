/* The lock that gives a path one writer, and each store's own scratch folder. */
#pragma once

#include "kvstore/base/files.h"

typedef struct writer_lock writer_lock;

/* Creates the folder if need be. The lock ends with its process, and is not inherited by fork. */
status writer_lock_take(const char *path, writer_lock **taken);
void writer_lock_release(writer_lock *lock);
bool writer_lock_covers(const writer_lock *lock, const char *path);

typedef struct scratch_folder {
    file_path path;
    int file;
    bool exists;
} scratch_folder;

/* Creates a new folder under `parent`, after removing any that dead stores left. `path` is the
 * store's, or NULL. */
status scratch_create(const char *parent, int64_t host, const char *path, scratch_folder *scratch);

/* Removes what the earlier writers of `path` have left under `parent`, on any host. Call it with
 * the path's lock, before any rank has created its own folder. */
status scratch_clear(const char *parent, const char *path);

/* Does nothing if `scratch` is all zeros. */
void scratch_remove(scratch_folder *scratch);

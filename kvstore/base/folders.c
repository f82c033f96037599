#include "kvstore/base/folders.h"

#include "kvstore/base/arith.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* The lock is that of an open file description, so no other use of the file can end it. A forked
 * child would share it, and keep it after its parent's death, so the child closes all in the list.
 */
struct writer_lock {
    int file;
    dev_t device;
    ino_t folder;
    writer_lock *next;
};

static pthread_mutex_t held_lock = PTHREAD_MUTEX_INITIALIZER;
static writer_lock *held;

static void before_fork(void)
{
    pthread_mutex_lock(&held_lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&held_lock);
}

static void in_child(void)
{
    for (; held; held = held->next) close(held->file);
    pthread_mutex_unlock(&held_lock);
}

static void watch_forks(void)
{
    (void)pthread_atfork(before_fork, in_parent, in_child);
}

bool writer_lock_covers(const writer_lock *lock, const char *path)
{
    struct stat info;
    return lock && stat(path, &info) == 0 && info.st_dev == lock->device &&
           info.st_ino == lock->folder;
}

static status lock_folder(const char *path, writer_lock *lock)
{
    for (const writer_lock *other = held; other; other = other->next)
        if (writer_lock_covers(other, path))
            return FAIL(STATUS_LOCKED, "%s is locked: this process has it open as its writer",
                        path);
    file_path name;
    struct stat info;
    TRY(path_format(&name, "%s/LOCK", path));
    if (stat(path, &info) != 0) return file_error("look at", path);
    *lock = (writer_lock){open(name.chars, O_RDWR | O_CREAT | O_CLOEXEC, 0666), info.st_dev,
                          info.st_ino, held};
    if (lock->file < 0)
        return FAIL(STATUS_IO_ERROR, "cannot write in %s: %s", path, strerror(errno));
    if (fcntl(lock->file, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0) return STATUS_OK;
    status result =
        errno == EAGAIN || errno == EACCES
            ? FAIL(STATUS_LOCKED,
                   "%s is locked by another writer. Only readonly stores can share it", path)
            : file_error("lock", name.chars);
    close(lock->file);
    return result;
}

status writer_lock_take(const char *path, writer_lock **taken)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    writer_lock *lock;
    TRY(folder_create(path));
    TRY(ALLOC(lock, 1));
    pthread_mutex_lock(&held_lock);
    status result = lock_folder(path, lock);
    if (result == STATUS_OK)
        held = *taken = lock;
    else
        free(lock);
    pthread_mutex_unlock(&held_lock);
    return result;
}

void writer_lock_release(writer_lock *lock)
{
    if (!lock) return;
    pthread_mutex_lock(&held_lock);
    writer_lock **link = &held;
    while (*link && *link != lock) link = &(*link)->next;
    if (*link) {
        *link = lock->next;
        /* A child that has just been forked may not have closed it yet. */
        (void)fcntl(lock->file, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
        close(lock->file);
    }
    pthread_mutex_unlock(&held_lock);
    free(lock);
}

/* A live store holds a lock on its scratch folder, ebbkv-scratch-BOOT-[PATH-]XXXXXX. Locks may not
 * reach across hosts, so on a shared file system a store removes only folders of its own boot, and
 * those of the path whose writer it has become. */
#define SCRATCH_PREFIX "ebbkv-scratch-"
#define HEX_NUMBER "+([0-9a-f])"
#define UNIQUE_PART "??????"

typedef struct scratch_family {
    const char *parent;
    char pattern[96];
} scratch_family;

typedef struct path_tag {
    char chars[24];
} path_tag;

/* The path's inode, which names it on every host, but only within its file system. */
static path_tag tag_of(const char *path, const char *parent)
{
    path_tag tag = {""};
    struct stat own, other;
    if (path && stat(path, &own) == 0 && stat(parent, &other) == 0 && own.st_dev == other.st_dev)
        (void)snprintf(tag.chars, sizeof tag.chars, "%" PRIx64 "-", (uint64_t)own.st_ino);
    return tag;
}

static int open_folder(const char *path)
{
    return open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static status remove_scratch(void *context, const char *name)
{
    const scratch_family *family = context;
    if (fnmatch(family->pattern, name, FNM_EXTMATCH) != 0) return STATUS_OK;
    file_path path;
    TRY(path_format(&path, "%s/%s", family->parent, name));
    int file = open_folder(path.chars);
    if (file < 0) return STATUS_OK;
    struct stat info;
    if (fstat(file, &info) == 0 && info.st_uid == geteuid() && flock(file, LOCK_EX | LOCK_NB) == 0)
        (void)folder_remove(path.chars);
    close(file);
    return STATUS_OK;
}

static bool is_local(const char *folder)
{
    enum { ZFS_SUPER_MAGIC = 0x2fc12fc1 };
    static const uint32_t kinds[] = {EXT4_SUPER_MAGIC,     XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC,     ZFS_SUPER_MAGIC, TMPFS_MAGIC,
                                     OVERLAYFS_SUPER_MAGIC};
    struct statfs system;
    if (statfs(folder, &system) != 0) return false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if ((uint32_t)system.f_type == kinds[i]) return true;
    return false;
}

static status remove_dead(const char *parent, const char *boot, const char *tag)
{
    scratch_family family = {.parent = parent};
    (void)snprintf(family.pattern, sizeof family.pattern, SCRATCH_PREFIX "%s-%s" UNIQUE_PART, boot,
                   tag);
    return folder_visit(parent, remove_scratch, &family);
}

status scratch_create(const char *parent, int64_t host, const char *path, scratch_folder *scratch)
{
    char boot[16];
    (void)snprintf(boot, sizeof boot, "%08" PRIx32, (uint32_t)host);
    TRY(folder_create(parent));
    (void)remove_dead(parent, is_local(parent) ? HEX_NUMBER : boot, "?(" HEX_NUMBER "-)");
    for (;;) {
        TRY(path_format(&scratch->path, "%s/" SCRATCH_PREFIX "%s-%sXXXXXX", parent, boot,
                        tag_of(path, parent).chars));
        if (!mkdtemp(scratch->path.chars))
            return FAIL(STATUS_IO_ERROR, "cannot create a scratch folder in %s: %s", parent,
                        strerror(errno));
        scratch->file = open_folder(scratch->path.chars);
        if (scratch->file < 0 && errno != ENOENT) {
            status result = file_error("open", scratch->path.chars);
            rmdir(scratch->path.chars);
            return result;
        }
        /* Until the folder is locked, another store can remove it as a dead store's. */
        if (scratch->file < 0) continue;
        bool taken = flock(scratch->file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        scratch->exists = !taken && access(scratch->path.chars, F_OK) == 0;
        if (scratch->exists) return STATUS_OK;
        close(scratch->file);
    }
}

status scratch_clear(const char *parent, const char *path)
{
    path_tag tag = tag_of(path, parent);
    return *tag.chars ? remove_dead(parent, HEX_NUMBER, tag.chars) : STATUS_OK;
}

void scratch_remove(scratch_folder *scratch)
{
    if (!scratch->exists) return;
    (void)folder_remove(scratch->path.chars);
    close(scratch->file);
    scratch->exists = false;
}

#include "tests/tbe/checkpoint/io_hooks.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char watched[PATH_MAX];
static io_observer _Atomic current;
static _Thread_local bool observing;

void io_watch(const char *folder, io_observer observer)
{
    pthread_mutex_lock(&lock);
    if (observer) (void)snprintf(watched, sizeof watched, "%s", folder);
    current = observer;
    pthread_mutex_unlock(&lock);
}

int io_let_pass(const io_call *call)
{
    (void)call;
    return 0;
}

bool ends_with(const char *text, const char *end)
{
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

bool io_thread_is(const char *name)
{
    char own[16];
    return pthread_getname_np(pthread_self(), own, sizeof own) == 0 && strcmp(own, name) == 0;
}

enum { GO_AHEAD = -1 };

/* GO_AHEAD, or else the call ends here with this errno. */
static int ask(io_call call)
{
    if (!current || observing) return GO_AHEAD;
    int verdict = GO_AHEAD;
    pthread_mutex_lock(&lock);
    observing = true;
    if (current && strncmp(call.path, watched, strlen(watched)) == 0) {
        int error = current(&call);
        if (error || call.kind == IO_SYNC) verdict = error;
    }
    observing = false;
    pthread_mutex_unlock(&lock);
    return verdict;
}

static int on_call(io_call call)
{
    int verdict;
    while ((verdict = ask(call)) == IO_LATER) usleep(1000);
    return verdict;
}

static int on_path(io_kind kind, const char *path)
{
    return on_call((io_call){.kind = kind, .path = path});
}

static int on_file(io_kind kind, int file, size_t bytes)
{
    if (!current || observing) return GO_AHEAD;
    char name[32];
    char path[PATH_MAX];
    (void)snprintf(name, sizeof name, "/proc/self/fd/%d", file);
    ssize_t length = readlink(name, path, sizeof path - 1);
    path[length < 0 ? 0 : length] = '\0';
    return on_call((io_call){kind, path, NULL, bytes});
}

#define HOOK(type, name, parameters, arguments, observed, failed)                                  \
    type hooked_##name parameters __asm__(#name);                                                  \
    type hooked_##name parameters                                                                  \
    {                                                                                              \
        static __typeof__(hooked_##name) *_Atomic real;                                            \
        if (!real) real = (__typeof__(hooked_##name) *)dlsym(RTLD_NEXT, #name);                    \
        __typeof__(hooked_##name) *next = real; /* GCC would call it with a plain load */          \
        int verdict = observed;                                                                    \
        if (verdict == GO_AHEAD) return next arguments;                                            \
        errno = verdict;                                                                           \
        return verdict ? (failed) : 0;                                                             \
    }

/* NOLINTBEGIN(bugprone-macro-parentheses) */
HOOK(int, open, (const char *path, int flags, mode_t mode), (path, flags, mode),
     on_path((flags & O_CREAT) ? IO_CREATE : IO_READ, path), -1)
/* A ring's reads could not be watched. */
HOOK(int, io_uring_queue_init, (unsigned entries, void *ring, unsigned flags),
     (entries, ring, flags), current ? ENOSYS : GO_AHEAD, -ENOSYS)
HOOK(DIR *, opendir, (const char *path), (path), on_path(IO_READ, path), NULL)
HOOK(int, stat, (const char *path, struct stat *info), (path, info), on_path(IO_READ, path), -1)
HOOK(ssize_t, read, (int file, void *bytes, size_t count), (file, bytes, count),
     on_file(IO_READ, file, 0), -1)
HOOK(ssize_t, pread, (int file, void *bytes, size_t count, off_t at), (file, bytes, count, at),
     on_file(IO_READ_AT, file, (size_t)at), -1)
HOOK(ssize_t, write, (int file, const void *bytes, size_t count), (file, bytes, count),
     on_file(IO_WRITE, file, count), -1)
HOOK(ssize_t, pwrite, (int file, const void *bytes, size_t count, off_t at),
     (file, bytes, count, at), on_file(IO_WRITE, file, count), -1)
HOOK(int, ftruncate, (int file, off_t size), (file, size), on_file(IO_WRITE, file, 0), -1)
HOOK(int, fsync, (int file), (file), on_file(IO_SYNC, file, 0), -1)
HOOK(int, fdatasync, (int file), (file), on_file(IO_SYNC, file, 0), -1)
HOOK(int, mkdir, (const char *path, mode_t mode), (path, mode), on_path(IO_MAKE_FOLDER, path), -1)
HOOK(char *, mkdtemp, (char *path), (path), on_path(IO_MAKE_FOLDER, path), NULL)
HOOK(int, link, (const char *from, const char *to), (from, to),
     on_call((io_call){IO_LINK, to, from, 0}), -1)
HOOK(int, rename, (const char *from, const char *to), (from, to), on_path(IO_RENAME, to), -1)
HOOK(int, unlink, (const char *path), (path), on_path(IO_REMOVE, path), -1)
HOOK(int, rmdir, (const char *path), (path), on_path(IO_REMOVE, path), -1)
HOOK(int, remove, (const char *path), (path), on_path(IO_REMOVE, path), -1)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Stands between the C library's file calls and both ebbkv and RocksDB, by defining their symbols.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum io_kind {
    IO_READ, /* also opening, listing and looking at */
    IO_READ_AT,
    IO_CREATE,
    IO_MAKE_FOLDER,
    IO_WRITE,
    IO_SYNC,
    IO_LINK,
    IO_RENAME,
    IO_REMOVE
} io_kind;

typedef struct io_call {
    io_kind kind;
    const char *path;
    const char *source; /* the old name, in a link */
    size_t bytes;       /* the size of a write, or the place of a read */
} io_call;

/* Runs before each call on a watched file, one at a time. Returns an errno to fail it with, 0,
 * or IO_LATER to stall the call and be asked again. */
enum { IO_LATER = -2 };
typedef int (*io_observer)(const io_call *call);

/* Watches all under `folder`, or nothing if `observer` is NULL. Watched syncs are not passed on:
 * only a power cut could tell, and they take most of the time. */
void io_watch(const char *folder, io_observer observer);

/* An observer that only has the syncs skipped. */
int io_let_pass(const io_call *call);

bool ends_with(const char *text, const char *end);

/* Whether the calling thread has that name. */
bool io_thread_is(const char *name);

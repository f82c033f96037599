#include "tbe/api/call.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"

#include <unistd.h>

#define SAME(public, internal) _Static_assert((int)(public) == (int)(internal), #public)
SAME(EBB_NOT_FINITE, STATUS_NOT_FINITE);
SAME(EBB_NOT_FOUND, STATUS_NOT_FOUND);
SAME(EBB_DEVICE_ERROR, STATUS_DEVICE_ERROR);
SAME(EBB_LOG_WARNING, LOG_WARNING);
SAME(EBB_CHANNEL_CHECK, CHANNEL_CHECK);
SAME(EBB_COMM_DONE, COMM_DONE);
SAME(EBB_COMM_PENDING, COMM_PENDING);
SAME(EBB_INT4, DTYPE_INT4);
SAME(EBB_POOL_NONE, POOLING_NONE);
SAME(EBB_TRIGGER_ID_COUNT, TRIGGER_ID_COUNT);
SAME(EBB_TRIGGER_MANUAL, TRIGGER_MANUAL);

enum { MAX_NESTING = 8 };

/* The stores that this thread is inside a call of. A callback may call other stores. */
static _Thread_local const ebb_store *entered[MAX_NESTING];
static _Thread_local double entered_at[MAX_NESTING]; /* 0: not timed */
static _Thread_local size_t nesting;

status api_check(const ebb_store *store, const char *call)
{
    if (!store) return FAIL(STATUS_INVALID_ARGUMENT, "%s: the store is NULL", call);
    if (store->process != getpid())
        return FAIL(STATUS_BAD_STATE,
                    "%s was called in a forked child, which does not inherit the store's rows",
                    call);
    bool inside = nesting == MAX_NESTING;
    for (size_t i = 0; i < nesting; i++) inside |= entered[i] == store;
    if (inside)
        return FAIL(STATUS_BAD_STATE, "%s was called from one of the store's callbacks", call);
    return STATUS_OK;
}

status api_enter(ebb_store *store, const char *call, access_mode mode)
{
    TRY(api_check(store, call));
    if (mode == ACCESS_WRITER && !store->trainer)
        return FAIL(STATUS_BAD_STATE, "%s is not possible on a readonly store", call);
    bool shares = mode == ACCESS_SHARED || mode == ACCESS_WATCHER;
    entered_at[nesting] = mode == ACCESS_WATCHER ? 0 : monotonic_seconds();
    entered[nesting++] = store;
    if (!shares) housekeeper_interrupt(&store->keeper);
    (shares ? pthread_rwlock_rdlock : pthread_rwlock_wrlock)(&store->lock);
    if (mode != ACCESS_RECOVERY && store->trainer && store->trainer->emptied) {
        api_leave(store, STATUS_OK);
        return FAIL(
            STATUS_BAD_STATE,
            "%s is not possible after a restore has failed: restore again, or close the store",
            call);
    }
    if (shares) return STATUS_OK;
    housekeeper_note_return(&store->keeper);
    store->comm.call = call;
    store->comm.step = store->progress.now.step;
    comm_progress(&store->comm);
    return STATUS_OK;
}

ebb_status api_leave(ebb_store *store, status result)
{
    double started = entered_at[--nesting];
    if (started) store->nanoseconds_in_calls += (uint64_t)((monotonic_seconds() - started) * 1e9);
    pthread_rwlock_unlock(&store->lock);
    return (ebb_status)result;
}

status check_index(size_t index, size_t count, const char *things)
{
    if (index < count) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "index %zu is out of range: there are %zu %s", index,
                count, things);
}

static status check_size(const void *given, size_t size, const char *name)
{
    TRY(require(given, name));
    size_t given_size;
    memcpy(&given_size, given, sizeof given_size);
    if (given_size == size) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT,
                "%s.size is %zu, not %zu: set it to the struct's sizeof, and build against the "
                "ebbkv.h of " EBB_VERSION,
                name, given_size, size);
}

status import_struct(void *copy, size_t size, const void *given, const char *name)
{
    TRY(check_size(given, size, name));
    memcpy(copy, given, size);
    return STATUS_OK;
}

status export_struct(void *given, const void *filled, size_t size, const char *name)
{
    TRY(check_size(given, size, name));
    memcpy(given, filled, size);
    memcpy(given, &size, sizeof size);
    return STATUS_OK;
}

/* What every public call does on its way in and out. */
#pragma once

#include "tbe/batch/engine.h"
#include "tbe/store/store.h"

typedef enum access_mode {
    ACCESS_SHARED,    /* beside other shared calls */
    ACCESS_WATCHER,   /* as ACCESS_SHARED, but not counted in seconds_in_calls */
    ACCESS_EXCLUSIVE, /* alone */
    ACCESS_WRITER,    /* alone, and not on a readonly store */
    ACCESS_RECOVERY   /* alone, and even after a restore has failed */
} access_mode;

/* Refuses a NULL store, a forked child, and a call from a callback. */
status api_check(const ebb_store *store, const char *call);

/* Does api_check, and then takes the lock. After a success, end the call with api_leave. */
status api_enter(ebb_store *store, const char *call, access_mode mode);
ebb_status api_leave(ebb_store *store, status result);

/* For a public call, whose result is an ebb_status. */
#define API_TRY(call)                                                                              \
    do {                                                                                           \
        status api_result = (call);                                                                \
        if (api_result != STATUS_OK) return (ebb_status)api_result;                                \
    } while (0)

/* Refuses an index that is not below the count of `things`. */
status check_index(size_t index, size_t count, const char *things);

/* Copy a struct from or to the caller, whose `size` must be this release's. */
status import_struct(void *copy, size_t size, const void *given, const char *name);
status export_struct(void *given, const void *filled, size_t size, const char *name);
#define IMPORT(copy, given, name) import_struct(copy, sizeof *(copy), given, name)
#define EXPORT(given, filled, name) export_struct(given, filled, sizeof *(filled), name)

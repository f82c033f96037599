/* What every public call does on its way in and out. */
#pragma once

#include "tbe/batch/engine.h"
#include "tbe/store/store.h"

typedef enum access_mode {
    ACCESS_SHARED,    /* beside other such calls */
    ACCESS_WATCHER,   /* the same, and its time is not counted */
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

/* The size with which each struct was first released. Fields are only ever added at the end. */
#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)NULL)->field))
#define FIRST_SIZE(pointer)                                                                        \
    _Generic((pointer), ebb_comm *                                                                 \
             : END_OF(ebb_comm, all_to_all_device), ebb_nccl_options *                             \
             : END_OF(ebb_nccl_options, timeout_seconds), ebb_open_options *                       \
             : END_OF(ebb_open_options, interrupted_context), ebb_input *                          \
             : END_OF(ebb_input, stream), ebb_output *                                             \
             : END_OF(ebb_output, rows), ebb_gradient *                                            \
             : END_OF(ebb_gradient, stream), ebb_rows *                                            \
             : END_OF(ebb_rows, found), ebb_checkpoint_options *                                   \
             : END_OF(ebb_checkpoint_options, no_wait), ebb_refresh_options *                      \
             : END_OF(ebb_refresh_options, step))

/* Copies a caller's struct of any release. Fields that an earlier release lacks become zero. A
 * later release's struct is refused only if it uses a field that this release lacks. */
status import_struct(void *copy, size_t size, size_t first_size, const void *given,
                     const char *name);
#define IMPORT(copy, given, name) import_struct(copy, sizeof *(copy), FIRST_SIZE(copy), given, name)

/* Fills as much of a caller's struct as both releases know. */
status export_struct(void *given, const void *filled, size_t size, const char *name);
#define EXPORT(given, filled, name) export_struct(given, filled, sizeof *(filled), name)

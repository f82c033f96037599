/* What every public call does on its way in and out. */
#ifndef TBE_API_CALL_H
#define TBE_API_CALL_H

#include "tbe/store/store.h"

typedef enum access_mode {
    ACCESS_SHARED,    /* beside other such calls */
    ACCESS_EXCLUSIVE, /* alone */
    ACCESS_WRITER     /* alone, and not on a readonly store */
} access_mode;

/* Refuses a NULL store, a forked child, and a call from a callback. */
status api_check(const ebb_store *store, const char *call);

/* That, and then takes the lock. After a success, end the call with api_leave. */
status api_enter(ebb_store *store, const char *call, access_mode mode);
ebb_status api_leave(ebb_store *store, status result);

/* For a public call, whose result is an ebb_status. */
#define API_TRY(call)                                                                              \
    do {                                                                                           \
        status api_result = (call);                                                                \
        if (api_result != STATUS_OK) return (ebb_status)api_result;                                \
    } while (0)

status require(const void *argument, const char *name);

/* Refuses more ids than a call takes, and a NULL array of any. */
status require_ids(const uint64_t *ids, size_t count);

/* Copies a caller's struct, which may be of a later release if it uses none of the new fields. */
status import_struct(void *copy, size_t size, const void *given, const char *name);
#define IMPORT(copy, given, name) import_struct(copy, sizeof *(copy), given, name)

/* Fills as much of a caller's struct as both releases know. */
status export_struct(void *given, const void *filled, size_t size, const char *name);
#define EXPORT(given, filled, name) export_struct(given, filled, sizeof *(filled), name)

#endif

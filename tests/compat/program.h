/* What the programs here share. Like a user's, they see nothing of ebbkv but an ebbkv.h. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* A copy that ends where an inaccessible page starts, so that a read or write past its end faults.
 * It is never freed. */
void *guarded_copy(const void *bytes, size_t size);

/* A pointer to such a struct, with its `size` and the given fields set. */
#define GUARDED(type, ...)                                                                         \
    ((type *)guarded_copy(&(type){.size = sizeof(type), __VA_ARGS__}, sizeof(type)))

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != EBB_OK) fail_msg("%s: %s", #call, ebb_last_error());                         \
    } while (0)

#define assert_floats(actual, ...)                                                                 \
    assert_memory_equal(actual, ((const float[]){__VA_ARGS__}), sizeof((float[]){__VA_ARGS__}))

/* Checks the scalar at a dotted path. A list's entry is named by its index or by its "name". */
void assert_json(const char *json, const char *path, const char *expected);
double json_number(const char *json, const char *path);

/* For cmocka: makes *state the path of a new folder, and deletes the folder. */
int create_folder(void **state);
int remove_folder(void **state);

/* Ends the program if the library is the grown one and no argument says so, or the reverse. */
void require_library(const char *version, int argc, char **argv);

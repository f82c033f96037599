/* What every C test needs: cmocka, seeded random numbers and temporary folders. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/hash.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

/* The exit status that CTest takes for a skip. */
enum { SKIPPED = 77 };

/* These take a `status` or an `ebb_status`. */
#define assert_ok(call) check_status((int)(call), 0, "", #call, __FILE__, __LINE__)
#define assert_refused(call, code, message_part)                                                   \
    check_status((int)(call), (int)(code), message_part, #call, __FILE__, __LINE__)

void check_status(int result, int expected, const char *message_part, const char *call,
                  const char *file, int line);

static inline uint64_t random_next(uint64_t *seed)
{
    return hash_of_id(*seed += UINT64_C(0x9e3779b97f4a7c15));
}

static inline uint64_t random_below(uint64_t *seed, uint64_t bound)
{
    return multiply_high(random_next(seed), bound);
}

/* Uniform in [-1, 1). */
static inline float random_float(uint64_t *seed)
{
    return (float)(random_next(seed) >> 40) * 0x1p-23F - 1;
}

/* calloc that cannot fail, even for no items. */
void *zeroed(size_t count, size_t size);

/* A new, empty folder. temp_folder_remove deletes it with its contents, and frees the name. */
char *temp_folder_create(void);
void temp_folder_remove(char *folder);

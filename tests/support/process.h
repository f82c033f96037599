/* What tests observe of their own process: its memory and the library's log. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Sanitizers keep freed memory and add their own, so the resident set means little under them. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED 1
#elif defined(__has_feature)
#define SANITIZED (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define SANITIZED 0
#endif

/* Whether EBBKV_LONG_TESTS=1 asks for the full sizes. */
bool long_tests(void);

/* The seed of a test that can afford only a sample of its kill or fault points. It differs by
 * commit, so that all points get their turn. It is printed, and EBBKV_TEST_SEED sets it. */
uint64_t sampling_seed(void);

/* A size in /proc/self/status, such as "VmSize:". */
int64_t status_bytes(const char *key);

int64_t resident_bytes(void);

/* The highest resident set since the last call. */
int64_t take_peak_resident_bytes(void);

/* Until resources_uncap, the process may map 256 MiB more, and dies after 20 s more on the CPU.
 * Sanitizers map what they like, so under them only the time is capped. */
void resources_cap(void);
void resources_uncap(void);

/* Resident memory that is not the store's. */
void *ballast_create(size_t bytes);
void ballast_free(void *ballast, size_t bytes);

/* Forgets the lines so far, and collects the library's from now on. */
void logs_capture(void);

/* Of the captured lines at an ebb_log_level that contain `part`: their count, and the last or "".
 */
size_t logs_count(int level, const char *part);
const char *logs_last(int level, const char *part);

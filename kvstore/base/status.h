/* Status codes, and the calling thread's error message. */
#pragma once

/* The same values as the public ebb_status. */
typedef enum status {
    STATUS_OK,
    STATUS_INVALID_ARGUMENT,
    STATUS_BAD_CONFIG,
    STATUS_NOT_FINITE,
    STATUS_NO_MEMORY,
    STATUS_IO_ERROR,
    STATUS_CORRUPT,
    STATUS_INCOMPATIBLE,
    STATUS_NOT_FOUND,
    STATUS_LOCKED,
    STATUS_BAD_STATE,
    STATUS_RANK_MISMATCH,
    STATUS_COMM_ERROR,
    STATUS_TIMEOUT,
    STATUS_INTERRUPTED,
    STATUS_DEVICE_ERROR
} status;

enum { STATUS_MESSAGE_SIZE = 1024 };

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Sets this thread's message. The arguments may include status_message(), to add context. */
void status_set_message(const char *format, ...) PRINTF_LIKE(1);
const char *status_message(void);

/* For libebbkv_cuda, which writes its messages there. */
char *status_message_buffer(void);

/* A macro, so that static analysis sees which code is returned. */
#define FAIL(code, ...) (status_set_message(__VA_ARGS__), (code))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        status try_result = (call);                                                                \
        if (try_result != STATUS_OK) return try_result;                                            \
    } while (0)

/* States an invariant. Only test builds check it, so that a release never aborts. */
#ifdef EBBKV_ASSERTIONS
#undef NDEBUG
#include <assert.h>
#define ASSERT(condition) assert(condition)
#else
#define ASSERT(condition) ((void)sizeof(!(condition)))
#endif

/* A result with its message, to carry across threads, ranks or clean-up calls. */
typedef struct failure {
    status code;
    char message[STATUS_MESSAGE_SIZE];
} failure;

void failure_capture(failure *saved, status code);
status failure_raise(const failure *saved);

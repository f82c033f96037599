/* What a harness defines, and how it reports a finding. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (condition) break;                                                                      \
        (void)fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);              \
        abort();                                                                                   \
    } while (0)

/* Serves the rows that the GPU's cache lacks, from the shard. host_calls describes these calls. */
#pragma once

#include "tbe/cuda/host/state.h"

status misses_locate(void *context, row_purpose purpose, const row_request *requests, size_t count);
size_t misses_check_out(void *context, row_reply *replies, char *records);
void misses_check_in(void *context, const char *records, size_t bytes, bool headers_only);

/* Ends a call: unpins the rows that it located. */
void misses_release(device_engine *self);

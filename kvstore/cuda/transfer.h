/* Copies rows between the shard and the GPU's records. This is host code, in libebbkv. */
#pragma once

#include "kvstore/cuda/device_record.h"
#include "kvstore/memory/shard.h"

/* Fills the weights and the element-wise state that follow a record's header. */
void device_record_fill(record_header *record, const row_shape *shape, const row_contents *row);

/* Overwrites rows in memory from records, or only their usage from bare headers. */
void shard_check_in(row_shard *shard, const char *records, size_t bytes, bool headers_only);

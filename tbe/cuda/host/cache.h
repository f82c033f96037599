/* The host's side of the GPU's cache: it answers the misses, and takes in what comes back. */
#pragma once

#include "tbe/cuda/host/state.h"

/* Every use of the library lies between these two. device_leave returns `result`, unless that is
 * STATUS_OK. */
status device_enter(device_engine *self, call_lane lane, void *stream);
status device_leave(device_engine *self, status result);

void device_check_in(const device_engine *self, const returned_rows *rows);
status device_take_victims(device_engine *self);

/* After a probe, finds the misses in the shard. No row has changed until device_answer_misses. */
status device_find_misses(device_engine *self);
status device_answer_misses(device_engine *self, gpu_batch **opened);

/* The shard's upper_cache. `context` is the engine. */
upper_cache device_write_back;

/* Between calls: lets the cache divide its memory anew, if that is due. */
status device_balance(device_engine *self);

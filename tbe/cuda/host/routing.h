/* A GPU's part in `routing: auto`. Counts and failures go over the host, in two exchanges for a
 * forward pass and one for a backward pass. Keys, rows and gradients go from GPU to GPU. */
#pragma once

#include "tbe/cuda/host/state.h"

/* For device_setup. `context` is the engine. */
status routing_keep_waiting(void *context, double seconds);
status routing_exchange(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                        const uint64_t *receive_bytes, void *const *stream);

/* Collective, as are the next. Tells each rank how many keys it will get, and fills `key_counts`.
 * `own` is this rank's result so far. */
status routing_announce_keys(device_engine *self, status own, const uint32_t *key_starts);

/* Returns `own` unless calls are routed. Then it fails on all ranks if it does on any. */
status routing_agree(device_engine *self, status own);

/* Has the next forward pass tell the owners of a prefetched batch's keys. */
status routing_hint(device_engine *self, const batch_rows *keys);

/* Prefetching on a GPU. The misses of a prefetched batch come in as soon as no earlier batch needs
 * the cache: at once, or else when the step ends, while the GPU is still working on that step. */
#pragma once

#include "tbe/cuda/host/state.h"

/* The engine's `input` describes the batch. */
status ahead_prefetch(device_engine *self);

/* Whether a batch is prefetched, and bringing in its misses is likely to pay. If so, does that. */
bool ahead_is_at_work(const device_engine *self);
status ahead_bring_in(device_engine *self);

/* Call this after each forward pass and lookup. */
void ahead_note_call(device_engine *self);

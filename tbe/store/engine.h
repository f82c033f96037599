/* The embedding-bag calls, as a CPU or a device carries them out.
 *
 * The API has taken the store's lock and checked the argument structs. It passes the result in as
 * `checked`, since under routing a refusal on one rank must reach the others: an engine then joins
 * the call's first exchange with it, and looks at no other argument. */
#ifndef TBE_STORE_ENGINE_H
#define TBE_STORE_ENGINE_H

#include "eviction/round.h"

#include <ebbkv.h>

typedef struct engine engine;

struct engine {
    /* On success the batch is open under `ticket`. */
    status (*forward)(engine *self, status checked, const ebb_input *input,
                      const ebb_output *output, ebb_batch ticket);
    /* Where it is not routed, many threads may be in it at once. */
    status (*lookup)(engine *self, status checked, const ebb_input *input,
                     const ebb_output *output);
    status (*prefetch)(engine *self, const ebb_input *input);
    status (*backward)(engine *self, status checked, const ebb_gradient *gradients, size_t count,
                       float grad_scale);
    status (*weight_grads)(engine *self, const ebb_gradient *gradient);
    status (*release)(engine *self, ebb_batch ticket);
    size_t (*open_batches)(engine *self);
    void (*destroy)(engine *self);

    /* For an engine that caches rows. `take_back` also comes before rows are read, written or
     * erased. A checkpoint calls `flush`, and a refresh `emptied`. Any may be NULL. */
    round_hooks hooks;
    status (*flush)(engine *self);
    void (*emptied)(engine *self);
};

status cpu_engine_open(ebb_store *store, engine **opened);

/* For `device: cuda:N`. */
status device_engine_open(ebb_store *store, engine **opened);

#endif

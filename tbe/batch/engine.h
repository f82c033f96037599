/* The embedding-bag calls. What is the same on a CPU and a GPU is done here: tickets, the open
 * batches, and telling the other ranks of a refusal. An engine's table of functions does the rest.
 */
#pragma once

#include "tbe/batch/batch.h"
#include "tbe/kernels/update_norm.h"
#include "tbe/store/parts.h"

typedef struct engine engine;

/* One of the batches of a backward call. */
typedef struct backward_source {
    open_batch *batch;
    const ebb_gradient *gradient;
} backward_source;

typedef struct backward_call {
    backward_source *sources;
    size_t count; /* at least 1 */
    float scale;
    float rank_share;   /* of each rank's gradient, in its owner's sum */
    uint64_t signature; /* of the batches, for the ranks to compare */
    double *squares;    /* if set, no row changes, and it gets the squared norm of this rank's rows'
                           sums */
} backward_call;

/* Under routing, a forward or a backward that fails before its first exchange must return through
 * engine_refuse. */
typedef struct engine_calls {
    /* A lookup if `opened` is NULL. Unless lookups are routed, many threads may be in it at once.
     */
    status (*forward)(engine *self, const ebb_input *input, const ebb_output *output,
                      open_batch **opened);
    status (*prefetch)(engine *self, const ebb_input *input);
    status (*backward)(engine *self, const backward_call *call);
    status (*weight_grads)(engine *self, const backward_source *source);
    void (*release)(engine *self, open_batch *batch);
    /* The host memory in its buffers, after freeing those that it can if asked to. */
    size_t (*buffer_bytes)(engine *self, bool freeing);
    void (*destroy)(engine *self);

    /* These are NULL in an engine that keeps no copies of rows. */
    upper_cache *write_back;
    status (*set_decay)(engine *self); /* reads the tables' decay rules anew from the catalog */
    status (*end_step)(engine *self);
    void (*add_stats)(engine *self, ebb_store_stats *stats);
} engine_calls;

/* The start of each engine's own struct. */
struct engine {
    const engine_calls *calls;
    row_parts parts;
    router routes;
    bool routing;     /* a call is using the router's buffers */
    open_batch *open; /* a list */
    size_t open_count;
    ebb_batch last_ticket;
    update_norm *update_norms; /* by table */
};

/* Allocates `size` zeroed bytes, and fills in their start. */
status engine_create(const engine_calls *calls, const row_parts *parts, size_t size,
                     engine **created);

/* It may be NULL. */
void engine_close(engine *self);

/* For the memory monitor. */
size_t engine_bytes(void *self, bool freeing);

/* Returns `refusal`. Under routing, it first joins the exchange that the other ranks have begun. */
status engine_refuse(engine *self, status refusal);

/* `checked` is the result of checking the argument structs. After a failure there, no other
 * argument is looked at. A NULL `ticket` makes a forward a lookup. */
status engine_forward(engine *self, status checked, const ebb_input *input,
                      const ebb_output *output, ebb_batch *ticket);
/* `squares` is NULL for an update: see backward_call. */
status engine_backward(engine *self, status checked, const ebb_gradient *gradients, size_t count,
                       float grad_scale, double *squares);
status engine_weight_grads(engine *self, const ebb_gradient *gradient);
status engine_release(engine *self, ebb_batch ticket);

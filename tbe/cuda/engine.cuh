/* The GPU engine: what one store keeps on the device, and the steps that its calls share. */
#pragma once

#include "kvstore/cuda/cache.cuh"
#include "tbe/cuda/kernels.cuh"

#include <optional>

extern "C" {
#include "tbe/cuda/host/library.h"
}

/* Where the items of one rank and table lie. */
struct span {
    uint64_t offset;
    uint32_t first, item_bytes;
};

/* Items that lie by rank and then by table, each table's being of one size. */
struct packing {
    uint64_t bytes;
    uint32_t count;
    host_array<uint64_t> rank_bytes;
    device_array<span> spans;
    device_array<char> buffer;
    device_array<char *> items; /* the address of each, after list_items or copy_weights */
};

/* What this rank sends and receives in an all-to-all. */
struct exchange {
    packing sent, received;
};

struct gpu_batch {
    gpu_batch *next; /* among the spares, or the prefetched */

    host_array<device_feature> features;
    uint32_t feature_count, unpooled, samples, id_count;
    device_array<feature_view> views;
    device_array<placement> places;
    grouping groups; /* of this rank's ids */
    device_array<row_use> uses;
    bool has_uses;

    /* What place_ids has found. */
    counter placed; /* the number of that call */
    pinned_array<input_report> report;
    pinned_array<int64_t> feature_starts;

    /* While it is prefetched. */
    ebb_input announced; /* its arrays may be gone, and are only compared */
    uint32_t announced_step;
    cudaEvent_t grouped;
    bool was_probed;

    /* Only when routed. `asked` groups the keys that all ranks sent to this rank. The starts give
     * the first key of each rank and table, among the keys sent and the keys received. */
    grouping asked;
    host_array<uint32_t> sent_starts, received_starts;
    exchange gradients;

    /* The weights of `groups` as forward saw them, in `received`. Kept when routed or weighted. */
    exchange rows;

    found_rows found;
    device_array<uint8_t> updatable; /* which of this rank's rows get an update */
    bool all_updatable;
    counter updated_after; /* the engine's `changes`, at its last update */

    ~gpu_batch()
    {
        if (grouped) (void)cudaEventDestroy(grouped);
    }
};

/* A stream of calls, and its room for grouping keys. */
struct lane {
    work_queue queue;
    grouper keys;
};

struct call_state {
    cudaStream_t caller;
    const device_input *input; /* null unless it is a forward pass or a lookup */
    gpu_batch *batch;
    bool is_prefetched; /* the batch is still among the prefetched */
    bool is_resumed;
    bool holds_up_calls;       /* it is work ahead, but on arrays that later calls use */
    bool only_updates;         /* it leaves the cache's slots as they are */
    const grouping *to_update; /* the groups of a backward pass, and their rows */
    found_rows *rows_to_update;
};

static constexpr counter NOTHING_LOCKED = ~counter{0};

struct gpu_engine {
    int device;
    uint32_t rank, ranks;
    bool exchanges_device_memory;
    decltype(device_setup::exchange) all_to_all;
    host_array<uint64_t *> hit_counters;
    update_norm *update_norms;
    pinned_array<float> sampled_changes; /* see kernel_context */

    /* Calls may come on different streams, and each follows `last_call`. Work ahead follows only
     * `last_change`, which leaves out the latest calls that only update rows. It keeps clear of
     * their batches, and of their slots, whose stamps start at `locked_from`. */
    lane calls, ahead;
    cudaEvent_t last_call, last_change, last_ahead;
    bool follows_ahead; /* the next call must wait for last_ahead */
    counter changes;    /* times that last_change was recorded */
    counter locked_from;
    uint64_t written_by_last_change; /* of the calls' queue */

    kernel_context kernels;
    row_cache cache;
    device_array<row_recipe> recipes;
    gpu_batch *spares;
    gpu_batch *prefetched; /* newest first */

    /* The call under way, and room for it. */
    call_state call;
    device_scope scope;
    lane *current;
    work_queue *queue; /* that lane's */
    std::optional<profile_timer> host_work;
    grouping merged, own_part;
    found_rows merged_rows;
    host_array<feature_view> views;
    counter placings;
    pinned_array<device_verdict> verdict;
    device_array<uint32_t> not_finite;
    device_array<gradient_term> terms;
    device_array<float> chunks, squares;
    pinned_array<double> partial_sums;
    device_array<update_rule> rules;
    pinned_array<char> listed;

    /* Room for routing. */
    exchange key_exchange;
    device_array<row_use> asked_uses;
    pinned_array<uint32_t> key_starts;
    host_array<span> spans;
    pinned_array<char> staged_send, staged_receive;
};

static inline uint32_t segment_count(const gpu_engine *engine)
{
    return engine->ranks * engine->kernels.table_count;
}

/* The grouping of the rows that this rank holds for the batch. */
static inline const grouping *own_groups(const gpu_engine *engine, const gpu_batch *batch)
{
    return engine->ranks > 1 ? &batch->asked : &batch->groups;
}

/* ---- arrays.cu: the caller's arrays ---- */

/* Refuses an array that this GPU cannot reach. Null passes. */
status check_reachable(const gpu_engine *engine, const void *array, const char *name);

/* Points the batch's features at an output or a gradient. */
status view_features(gpu_engine *engine, gpu_batch *batch, const float *pooled,
                     const float *const *rows);

/* ---- batches.cu ---- */

/* Gives a batch that is in no list. */
status take_spare(gpu_engine *engine, gpu_batch **batch);
void engine_release(gpu_engine *engine, gpu_batch *batch);

/* Takes the input's features, and makes room for its ids. */
status describe_batch(gpu_engine *engine, const device_input *input, gpu_batch *batch);
bag_view bags_of(const ebb_input *arrays, const gpu_batch *batch);

/* Checks the input, and makes its keys. With `compares`, they should be those of batch->groups. */
status place_batch(gpu_engine *engine, const device_input *input, gpu_batch *batch, bool compares);
status group_batch(gpu_engine *engine, gpu_batch *batch);

/* Counts the groups' uses, where their sizes do not tell all. `scores` may be null. */
status count_batch(gpu_engine *engine, gpu_batch *batch, const float *scores);

static inline const row_use *uses_of(const gpu_batch *batch)
{
    return batch->has_uses ? batch->uses.data() : nullptr;
}

/* Waits for the groups, and copies them to the host. `updatable` may be null. */
status list_groups(gpu_engine *engine, group_view groups, const uint8_t *updatable,
                   batch_rows *rows);

/* ---- prefetch.cu ---- */

status engine_prefetch(gpu_engine *engine, const device_input *input, batch_rows *keys);
status engine_probe_prefetched(gpu_engine *engine, moment now, bool *probed);

/* The prefetched batch that is likeliest to have this input's ids, or null. */
gpu_batch *find_prefetched(const gpu_engine *engine, const device_input *input);
void take_prefetched(gpu_engine *engine, const device_input *input, gpu_batch *batch);

/* Whether the input is known to be the batch's, and the cache to be as its prefetch left it. */
bool can_resume(const gpu_engine *engine, const device_input *input, const gpu_batch *batch);

/* ---- resolve.cu and update.cu: the steps of library.h ---- */

status engine_take_input(gpu_engine *engine, const device_input *input, bool *waits);
status engine_read_input(gpu_engine *engine, input_facts *facts);
status engine_list_misses(gpu_engine *engine, miss_list *misses);
status engine_commit(gpu_engine *engine, reply_totals answers, gpu_batch **opened);
status engine_take_gradients(gpu_engine *engine, const device_update *update, bool *probed);
status engine_update(gpu_engine *engine, const device_update *update, returned_rows *uncached);
status engine_weight_grads(gpu_engine *engine, const device_gradient *gradient);

/* ---- route.cu ---- */

enum item_kind { ITEM_KEY, ITEM_WEIGHTS, ITEM_GRADIENT };

/* Makes room for items, given the first of each rank and table. */
status pack_items(gpu_engine *engine, packing *packed, item_kind kind, const uint32_t *starts);

status list_items(gpu_engine *engine, packing *packed);

/* Starts the all-to-all. `received` is filled before any later work of the engine runs. */
status run_exchange(gpu_engine *engine, exchange *both);

/* Once the host has `key_starts`, lays out the batch's distinct keys for their owners. */
status pack_keys(gpu_engine *engine, gpu_batch *batch);

status engine_reserve_keys(gpu_engine *engine, uint32_t count);

/* Sends the keys to their owners, which group them as `asked`, add up their uses, and probe. */
status engine_send_keys(gpu_engine *engine, const uint32_t *counts);

/* Copies the weights of rows[group_of[i]], or of rows[i] if group_of is null, to item i. */
status copy_weights(gpu_engine *engine, const grouping *groups, const uint32_t *group_of,
                    char *const *rows, packing *packed);

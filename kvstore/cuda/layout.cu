/* Divides the cache's memory among the pools by their demand: at first the rows that their tables
 * are expected to have, and later the rows that they hold and displace. A new division empties the
 * cache, so it is made only once displacements have cost about as much as that will. */
#include "kvstore/cuda/cache.cuh"

static_assert(SLOT_OVERHEAD == 2 * sizeof(uint8_t) + sizeof(counter));

/* Sets fill unevenly, so a pool holds its rows only if it has this much room for each. */
static constexpr double SLACK = 1.5;
/* A pool is crowded if it displaces this share of its demand between two reviews. */
static constexpr double CROWDED_SHARE = 1.0 / 16;
/* The least that a crowded pool must gain by a new division. */
static constexpr double LEAST_GROWTH = 1.25;
/* Of an equal share, what a pool without demand keeps. */
static constexpr double IDLE_SHARE = 1.0 / 16;

static double slot_bytes(const pool_state *pool)
{
    return pool->record_size + SLOT_OVERHEAD;
}

static double bytes_of(const pool_state *pool)
{
    return (double)pool->sets * SET_WAYS * slot_bytes(pool);
}

static uint32_t newly_displaced(const row_cache *cache, uint32_t pool)
{
    return cache->host_counts.data()[pool].displaced - cache->pools.data()[pool].displaced_before;
}

static bool is_crowded(const row_cache *cache, uint32_t p)
{
    const pool_state *pool = &cache->pools.data()[p];
    return newly_displaced(cache, p) * slot_bytes(pool) > CROWDED_SHARE * pool->demand;
}

/* What a pool gets before the rest is shared out: room for its demand, if that is small or if the
 * pool has that room already. */
static double first_share(const row_cache *cache, uint32_t p)
{
    const pool_state *pool = &cache->pools.data()[p];
    double equal = (double)cache->memory.capacity / cache->sets.pool_count;
    double kept = is_crowded(cache, p) ? 0 : bytes_of(pool);
    return CLAMP(SLACK * pool->demand, IDLE_SHARE * equal, MAX(equal / 2, kept));
}

static void plan_sets(row_cache *cache)
{
    uint32_t count = cache->sets.pool_count;
    double budget = (double)cache->memory.capacity, given = 0, demand = 0;
    for (uint32_t p = 0; p < count; p++) {
        given += first_share(cache, p);
        demand += cache->pools.data()[p].demand;
    }
    for (uint32_t p = 0; p < count; p++) {
        pool_state *pool = &cache->pools.data()[p];
        double bytes = first_share(cache, p) * MIN(1, budget / given) +
                       MAX(budget - given, 0) * pool->demand / demand;
        pool->planned_sets = (uint32_t)MIN(bytes / slot_bytes(pool) / SET_WAYS,
                                           (double)(NOT_CACHED / SET_WAYS / count));
    }
}

uint64_t cache_used_bytes(const row_cache *cache)
{
    double bytes = 0;
    for (uint32_t p = 0; p < cache->sets.pool_count; p++)
        bytes += cache->host_counts.data()[p].rows * slot_bytes(&cache->pools.data()[p]);
    return (uint64_t)bytes;
}

static void start_review(row_cache *cache)
{
    for (uint32_t p = 0; p < cache->sets.pool_count; p++) {
        pool_state *pool = &cache->pools.data()[p];
        pool->probed = 0;
        pool->displaced_before = cache->host_counts.data()[p].displaced;
    }
}

bool cache_plan_division(row_cache *cache)
{
    uint32_t count = cache->sets.pool_count;
    pool_state *pools = cache->pools.data();
    double used = (double)cache_used_bytes(cache), displaced = 0;
    for (uint32_t p = 0; p < count; p++)
        displaced += newly_displaced(cache, p) * slot_bytes(&pools[p]);
    /* The more of the cache is idle, the more there is to gain. */
    if (displaced <= used * used / (double)cache->memory.capacity) return false;

    for (uint32_t p = 0; p < count; p++) {
        double in_use = (double)MIN((uint64_t)cache->host_counts.data()[p].rows, pools[p].probed);
        pools[p].demand = (in_use + newly_displaced(cache, p)) * slot_bytes(&pools[p]);
    }
    plan_sets(cache);
    bool pays = false;
    for (uint32_t p = 0; p < count; p++)
        pays |= is_crowded(cache, p) && pools[p].planned_sets > LEAST_GROWTH * pools[p].sets;
    for (uint32_t p = 0; p < count && !pays; p++) pools[p].planned_sets = pools[p].sets;
    start_review(cache);
    return pays;
}

status cache_report_counts(row_cache *cache, work_queue *queue)
{
    return cache->host_counts.read(queue, cache->counts.data(), cache->sets.pool_count);
}

/* The slots' tags, dirty flags and stamps come first, then each pool's records. */
static void place_pools(row_cache *cache)
{
    cache->slot_count = 0;
    for (uint32_t p = 0; p < cache->sets.pool_count; p++) {
        pool_state *pool = &cache->pools.data()[p];
        pool->sets = pool->planned_sets;
        cache->slot_count += (uint64_t)pool->sets * SET_WAYS;
    }
    uint8_t *memory = static_cast<uint8_t *>(cache->memory.start);
    cache->sets.tags = memory;
    cache->sets.dirty_flags = memory + cache->slot_count;
    cache->sets.stamps = reinterpret_cast<counter *>(memory + 2 * cache->slot_count);
    char *records = reinterpret_cast<char *>(memory + SLOT_OVERHEAD * cache->slot_count);
    cached_table *tables = cache->tables.data();
    for (uint32_t p = 0, first_slot = 0; p < cache->sets.pool_count; p++) {
        const pool_state *pool = &cache->pools.data()[p];
        for (cached_table *table = tables; table < tables + cache->table_count; table++) {
            if (table->pool != p) continue;
            table->first_slot = first_slot;
            table->sets = pool->sets;
            table->records = records;
        }
        first_slot += pool->sets * SET_WAYS;
        records += (uint64_t)pool->sets * SET_WAYS * pool->record_size;
    }
}

static status divide(row_cache *cache, work_queue *queue)
{
    /* No report of the old counts may arrive after this. */
    TRY(queue_wait(queue));
    memset(cache->host_counts.data(), 0, cache->sets.pool_count * sizeof(pool_counts));
    start_review(cache);
    place_pools(cache);
    return cache->device_tables.assign(queue, cache->tables.data(), cache->table_count);
}

status cache_clear(row_cache *cache, work_queue *queue)
{
    if (cache->victims_pending)
        CUDA_TRY(cudaStreamWaitEvent(queue->stream, cache->victims_arrived, 0));
    /* Its wait may time out, and the rows must go even then. */
    status divided = divide(cache, queue);
    cache->last_loss = cache->clock;
    cache->dirty_flags = 0;
    cache->holds_rows = cache->can_resume = cache->victims_pending = cache->has_hits = false;
    TRY(queue_fill(queue, cache->counts.data(), 0, cache->sets.pool_count * sizeof(pool_counts)));
    TRY(queue_fill(queue, cache->memory.start, 0, SLOT_OVERHEAD * cache->slot_count));
    return divided;
}

/* ---- Opening and closing ---- */

static status allocate_budget(row_cache *cache, double budget, bool is_fraction)
{
    size_t free_bytes, total_bytes;
    CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    if (is_fraction) budget *= (double)total_bytes;
    void *memory = nullptr;
    cudaError_t result = cudaErrorMemoryAllocation;
    if (budget <= (double)free_bytes) {
        cache->memory.capacity = MAX((size_t)budget, 1);
        result = cudaMalloc(&memory, cache->memory.capacity);
    }
    status code = cuda_status(result, "cudaMalloc");
    if (code == STATUS_OK) cache->memory.start = memory;
    if (result != cudaErrorMemoryAllocation) return code;
    return FAIL(STATUS_NO_MEMORY,
                "memory.device asks for %.1f MiB, but the GPU has %.1f MiB free, of %.1f MiB",
                budget / MIB, (double)free_bytes / MIB, (double)total_bytes / MIB);
}

static status form_pools(row_cache *cache, work_queue *queue)
{
    host_array<uint32_t> first_tables;
    TRY(first_tables.reserve(cache->table_count));
    TRY(cache->pools.reserve(cache->table_count));
    pool_state *pools = cache->pools.data();
    uint32_t count = 0;
    for (uint32_t t = 0; t < cache->table_count; t++) {
        cached_table *table = &cache->tables.data()[t];
        table->record_size = device_record_bytes(&table->shape);
        cache->team_size = MAX(cache->team_size, team_size_for(table->shape.dim));
        table->pool = 0;
        while (table->pool < count && pools[table->pool].record_size != table->record_size)
            table->pool++;
        if (table->pool < count) continue;
        pools[count] = {};
        pools[count].record_size = table->record_size;
        first_tables.data()[count++] = t;
    }
    TRY(cache->first_tables.assign(queue, first_tables.data(), count));
    TRY(cache->device_tables.reserve(queue, cache->table_count));
    TRY(cache->counts.reserve(queue, count));
    TRY(cache->host_counts.reserve(count));
    memset(cache->host_counts.data(), 0, count * sizeof(pool_counts));
    cache->sets.tables = cache->device_tables.data();
    cache->sets.pools = cache->first_tables.data();
    cache->sets.pool_count = count;
    cache->sets.counts = cache->counts.data();
    return STATUS_OK;
}

/* A pool with a table of unknown size asks for at least an equal share. */
static void expect_rows(row_cache *cache, const uint64_t *expected_rows)
{
    double equal = (double)cache->memory.capacity / cache->sets.pool_count;
    for (uint32_t t = 0; t < cache->table_count; t++) {
        pool_state *pool = &cache->pools.data()[cache->tables.data()[t].pool];
        pool->demand += (double)expected_rows[t] * slot_bytes(pool);
        if (!expected_rows[t]) pool->demand = MAX(pool->demand, equal);
    }
}

status cache_open(row_cache *cache, work_queue *queue, double budget, bool is_fraction,
                  const uint64_t *expected_rows)
{
    TRY(allocate_budget(cache, budget, is_fraction));
    TRY(form_pools(cache, queue));
    TRY(cache_reserve_flushes(cache, queue));
    CUDA_TRY(cudaStreamCreateWithFlags(&cache->outbound, cudaStreamNonBlocking));
    CUDA_TRY(cudaEventCreateWithFlags(&cache->victims_arrived, cudaEventDisableTiming));
    expect_rows(cache, expected_rows);
    plan_sets(cache);
    return cache_clear(cache, queue);
}

void cache_close(row_cache *cache)
{
    if (cache->outbound) (void)cudaStreamSynchronize(cache->outbound);
    if (cache->outbound) (void)cudaStreamDestroy(cache->outbound);
    if (cache->victims_arrived) (void)cudaEventDestroy(cache->victims_arrived);
}

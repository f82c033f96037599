/* Divides the budget among the tables. */
#include "kvstore/cuda/cache.cuh"

static_assert(SLOT_OVERHEAD == 2 * sizeof(uint8_t) + sizeof(counter));

/* The first table of the pool that `table` belongs to. */
static cached_table *pool_founder(cached_table *tables, const cached_table *table)
{
    while (tables->record_size != table->record_size) tables++;
    return tables;
}

/* Each table brings the same number of slots to its pool. Returns the bytes of all records. */
static uint64_t size_pools(row_cache *cache, uint64_t budget)
{
    cached_table *tables = cache->tables.data(), *end = tables + cache->table_count;
    uint64_t bytes_per_row = 0;
    for (cached_table *table = tables; table < end; table++) {
        table->record_size = device_record_bytes(&table->shape);
        bytes_per_row += table->record_size + SLOT_OVERHEAD;
        cache->team_size = MAX(cache->team_size, team_size_for(table->shape.dim));
    }
    uint64_t rows = MIN(budget / bytes_per_row, (NOT_CACHED - 1) / cache->table_count);
    uint64_t bytes = 0;
    for (cached_table *table = tables; table < end; table++) {
        if (pool_founder(tables, table) != table) continue;
        uint64_t members = 0;
        for (cached_table *other = table; other < end; other++)
            members += other->record_size == table->record_size;
        table->first_slot = (uint32_t)cache->slot_count;
        table->sets = (uint32_t)(rows * members / SET_WAYS);
        cache->slot_count += (uint64_t)table->sets * SET_WAYS;
        bytes += (uint64_t)table->sets * SET_WAYS * table->record_size;
    }
    return bytes;
}

/* The slots' tags, dirty flags and stamps come first, then each pool's records. */
static void place_pools(row_cache *cache)
{
    uint8_t *memory = static_cast<uint8_t *>(cache->memory.start);
    cache->sets.tags = memory;
    cache->sets.dirty_flags = memory + cache->slot_count;
    cache->sets.stamps = reinterpret_cast<counter *>(memory + 2 * cache->slot_count);
    char *records = reinterpret_cast<char *>(memory + SLOT_OVERHEAD * cache->slot_count);
    cached_table *tables = cache->tables.data();
    for (cached_table *table = tables; table < tables + cache->table_count; table++) {
        cached_table *founder = pool_founder(tables, table);
        table->first_slot = founder->first_slot;
        table->sets = founder->sets;
        table->records = table == founder ? records : founder->records;
        if (table == founder) records += (uint64_t)table->sets * SET_WAYS * table->record_size;
    }
}

static status allocate_budget(row_cache *cache, double budget, bool is_fraction)
{
    size_t free_bytes, total_bytes;
    CUDA_TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    if (is_fraction) budget *= (double)total_bytes;
    void *memory = nullptr;
    cudaError_t result = cudaErrorMemoryAllocation;
    if (budget <= (double)free_bytes) {
        uint64_t bytes = size_pools(cache, (uint64_t)budget);
        result = cudaMalloc(&memory, MAX(bytes + SLOT_OVERHEAD * cache->slot_count, 1));
    }
    status code = cuda_status(result, "cudaMalloc");
    if (code == STATUS_OK) cache->memory.start = memory;
    if (result != cudaErrorMemoryAllocation) return code;
    return FAIL(STATUS_NO_MEMORY,
                "memory.device asks for %.1f MiB, but the GPU has %.1f MiB free, of %.1f MiB",
                budget / MIB, (double)free_bytes / MIB, (double)total_bytes / MIB);
}

static status list_pools(row_cache *cache, work_queue *queue)
{
    cached_table *tables = cache->tables.data();
    host_array<uint32_t> founders;
    TRY(founders.reserve(cache->table_count));
    for (uint32_t i = 0; i < cache->table_count; i++)
        if (pool_founder(tables, &tables[i]) == &tables[i])
            founders.data()[cache->sets.pool_count++] = i;
    TRY(cache->pools.assign(queue, founders.data(), cache->sets.pool_count));
    cache->sets.pools = cache->pools.data();
    return STATUS_OK;
}

status cache_open(row_cache *cache, work_queue *queue, double budget, bool is_fraction)
{
    TRY(allocate_budget(cache, budget, is_fraction));
    place_pools(cache);
    TRY(cache->device_tables.assign(queue, cache->tables.data(), cache->table_count));
    cache->sets.tables = cache->device_tables.data();
    TRY(list_pools(cache, queue));
    CUDA_TRY(cudaStreamCreateWithFlags(&cache->outbound, cudaStreamNonBlocking));
    CUDA_TRY(cudaEventCreateWithFlags(&cache->victims_arrived, cudaEventDisableTiming));
    return cache_clear(cache, queue);
}

void cache_close(row_cache *cache)
{
    if (cache->outbound) (void)cudaStreamSynchronize(cache->outbound);
    if (cache->outbound) (void)cudaStreamDestroy(cache->outbound);
    if (cache->victims_arrived) (void)cudaEventDestroy(cache->victims_arrived);
}

status cache_clear(row_cache *cache, work_queue *queue)
{
    if (cache->victims_pending) TRY(queue_wait_for(queue, cache->victims_arrived));
    cache->last_loss = cache->clock;
    cache->dirty_flags = 0;
    cache->holds_rows = cache->marked = cache->victims_pending = false;
    return queue_fill(queue, cache->memory.start, 0, SLOT_OVERHEAD * cache->slot_count);
}

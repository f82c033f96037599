/* How the kernels that move rows share out their work.
 *
 * A block takes a tile of neighbouring items, such as bags or ids. First one thread for each item
 * follows the pointers that lead to its rows, and plans a job, so those chains of loads all
 * overlap. Then the block forms teams that suit the widest row among its jobs, and they take the
 * jobs in turn. One launch thus serves tables of any widths. */
#pragma once

#include "kvstore/cuda/launch.cuh"

struct tiling {
    uint32_t items, tile, blocks;

    uint64_t threads() const
    {
        return (uint64_t)blocks * BLOCK_THREADS;
    }
};

/* Pass the widest table's team size as `item_threads`. Tiles grow beyond an item for each team only
 * once there are enough blocks to fill a GPU. */
static inline tiling tiling_for(uint32_t items, uint32_t item_threads)
{
    enum { ENOUGH_BLOCKS = 2048 };
    uint32_t tile = BLOCK_THREADS / item_threads;
    while (tile < BLOCK_THREADS && items / (2 * tile) >= ENOUGH_BLOCKS) tile *= 2;
    return {items, tile, (uint32_t)divide_up(items, tile)};
}

/* All threads of a block call this, once. plan(item, &job) returns whether the item has a job, and
 * if so sets job.dim. work(team, job) must give the same bits for any team that suits job.dim or
 * is larger. */
template <typename Job, typename Plan, typename Work>
__device__ void run_jobs(tiling tiles, uint32_t block, Plan plan, Work work)
{
    __shared__ Job jobs[BLOCK_THREADS];
    __shared__ uint32_t job_count, team_size;
    if (threadIdx.x == 0) job_count = 0, team_size = 1;
    __syncthreads();
    uint32_t item = block * tiles.tile + threadIdx.x;
    Job job;
    if (threadIdx.x < tiles.tile && item < tiles.items && plan(item, &job)) {
        jobs[atomicAdd(&job_count, 1U)] = job;
        atomicMax(&team_size, team_size_for(job.dim));
    }
    __syncthreads();
    team us(team_size);
    int shift = __ffs((int)us.size) - 1;
    for (uint32_t i = threadIdx.x >> shift; i < job_count; i += BLOCK_THREADS >> shift)
        work(us, jobs[i]);
}

/* Does use(source, load(source)), where source is find(i), for each i from `first` to `end` in
 * order. A thread stalls at the first use of what it has loaded, so this starts `batch` loads
 * before it uses any. */
template <uint32_t batch, typename Find, typename Load, typename Use>
__device__ void load_in_batches(uint32_t first, uint32_t end, Find find, Load load, Use use)
{
#pragma unroll 1
    for (; first < end; first += batch) {
        decltype(find(first)) sources[batch];
        decltype(load(*sources)) loaded[batch] = {};
#pragma unroll
        for (uint32_t i = 0; i < batch; i++) sources[i] = find(MIN(first + i, end - 1));
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            if (first + i < end) loaded[i] = load(sources[i]);
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            if (first + i < end) use(sources[i], loaded[i]);
    }
}

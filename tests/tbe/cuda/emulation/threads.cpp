/* Runs a kernel's threads as fibers. A fiber runs one thread after another to its end, and is only
 * left when a thread has to wait, so most kernels cost no more than a loop. */
#include "cuda_runtime.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <ucontext.h>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace
{
constexpr unsigned WARP = 32;

struct fiber {
    ucontext_t context;
    void *resume_point[5] = {}; /* of __builtin_setjmp */
    char stack[64 * 1024];
};

struct gpu_thread {
    fiber *home;   /* null until it starts */
    unsigned mask; /* of the shuffle that it waits in, or 0 */
    int lane_bits;
    float offered, received;
};

std::minstd_rand chance(1);
const std::function<void()> *kernel_body;
std::vector<gpu_thread> threads;
std::vector<unsigned> runnable, at_barrier;
unsigned live;

fiber launcher, *running = &launcher;
std::vector<std::unique_ptr<fiber>> fibers;
std::vector<fiber *> idle;

void fiber_main();

void prepare(fiber *made)
{
    getcontext(&made->context);
    made->context.uc_stack = {made->stack, 0, sizeof made->stack};
    makecontext(&made->context, fiber_main, 0);
}

#ifdef __x86_64__
/* swapcontext makes a system call, and has ASan clear a stack's shadow: together, most of a
 * kernel's time. These are hidden from ASan, which would take the jump for the end of a stack. */
__attribute__((noinline, no_sanitize("address", "undefined"))) void resume(fiber *to)
{
    if (to->resume_point[1]) __builtin_longjmp(to->resume_point, 1);
    setcontext(&to->context);
}

__attribute__((noinline, no_sanitize("address", "undefined"))) void switch_fibers(fiber *from,
                                                                                  fiber *to)
{
    if (!__builtin_setjmp(from->resume_point)) resume(to);
}
#else
void switch_fibers(fiber *from, fiber *to)
{
    swapcontext(&from->context, &to->context);
}
#endif

fiber *take_fiber()
{
    if (idle.empty()) {
        idle.push_back(fibers.emplace_back(new fiber).get());
        prepare(idle.back());
    }
    fiber *taken = idle.back();
    idle.pop_back();
    return taken;
}

/* Moves on to a random runnable thread, or back to the launcher at the block's end. */
void schedule()
{
    if (!at_barrier.empty() && at_barrier.size() == live) runnable.swap(at_barrier);
    fiber *from = running;
    if (live == 0) {
        running = &launcher;
    } else {
        if (runnable.empty()) emulation::die("threads wait at different barriers or shuffles");
        std::swap(runnable[chance() % runnable.size()], runnable.back());
        threadIdx.x = runnable.back();
        runnable.pop_back();
        gpu_thread &next = threads[threadIdx.x];
        if (!next.home) next.home = take_fiber();
        running = next.home;
    }
    if (running != from) switch_fibers(from, running);
}

void fiber_main()
{
    for (;;) {
        (*kernel_body)();
        live--;
        idle.push_back(running);
        schedule();
    }
}
} // namespace

void emulation::run_grid(unsigned blocks, unsigned count, const std::function<void()> &kernel)
{
    kernel_body = &kernel;
    gridDim.x = blocks;
    blockDim.x = count;
    std::vector<unsigned> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), chance);
    for (unsigned block : order) {
        blockIdx.x = block;
        threads.assign(count, gpu_thread{});
        runnable.resize(count);
        std::iota(runnable.begin(), runnable.end(), 0);
        live = count;
        schedule();
    }
}

void emulation::maybe_give_way()
{
    if (chance() % 8 != 0) return;
    runnable.push_back(threadIdx.x);
    schedule();
}

void __syncthreads()
{
    if (emulation_planted.no_barriers) return;
    at_barrier.push_back(threadIdx.x);
    schedule();
}

float __shfl_xor_sync(unsigned mask, float value, int lane_bits)
{
    unsigned lane = threadIdx.x % WARP, first = threadIdx.x - lane;
    if (!(mask >> lane & 1) || !(mask >> (lane ^ lane_bits) & 1))
        emulation::die("a shuffle involves a lane outside its mask");
    gpu_thread *warp = &threads[first], &self = warp[lane];
    self.mask = mask;
    self.lane_bits = lane_bits;
    self.offered = value;

    bool all_here = true;
    for (unsigned i = 0; i < WARP && all_here; i++)
        all_here = !(mask >> i & 1) || warp[i].mask == mask;
    for (unsigned i = 0; i < WARP && all_here; i++) {
        if (!(mask >> i & 1)) continue;
        warp[i].received = warp[i ^ warp[i].lane_bits].offered;
        warp[i].mask = 0;
        runnable.push_back(first + i);
    }
    schedule();
    return self.received;
}

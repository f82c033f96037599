/* Routing between GPUs, and the NCCL communicator. Each rank is a process. Two ranks share a GPU if
 * there is only one, and a third joins only if there are three. */
#include "kvstore/base/clock.h"
#include "tests/support/stores.h"
#include "tests/tbe/cuda/trainer.h"

#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef CUDA_EMULATION
#include <nccl.h>
enum { TIMEOUT_SECONDS = 2 };
#else
enum { TIMEOUT_SECONDS = 10 }; /* NCCL takes seconds to connect */
#endif

/* Memory that the ranks share. */
static struct meeting {
    char id[EBB_NCCL_ID_BYTES];
    atomic_int arrivals;
} * meeting;

static int rank, ranks, gpus;

static int own_gpu(void)
{
    return rank % gpus;
}

static void wait_for_all(void)
{
    static int met;
    meeting->arrivals++;
    for (met += ranks; meeting->arrivals < met;) sleep_seconds(1e-4);
}

/* NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts. */
static void start_rank(void)
{
    char host[] = {'h', (char)('0' + rank), '\0'};
    if (ranks > gpus) setenv("NCCL_HOSTID", host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    (void)signal(SIGSEGV, SIG_DFL);
    assert_cuda(cudaSetDevice(own_gpu()));
}

static void run_ranks(int count, void (*job)(void))
{
    meeting =
        mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(meeting != MAP_FAILED);
    ranks = gpus < count ? 2 : count;
    pid_t children[3];
    for (rank = 0; rank < ranks; rank++) {
        children[rank] = fork();
        assert_true(children[rank] >= 0);
        if (children[rank] > 0) continue;
        start_rank();
        job();
        _exit(0);
    }
    int result = 0;
    for (int left = ranks; left > 0 && result == 0; left--) {
        pid_t ended = wait(&result);
        for (int i = 0; i < ranks; i++)
            if (children[i] == ended) children[i] = 0;
    }
    for (int i = 0; i < ranks; i++)
        if (children[i] && kill(children[i], SIGKILL) == 0) waitpid(children[i], NULL, 0);
    munmap(meeting, sizeof *meeting);
    assert_int_equal(result, 0);
}

static ebb_nccl_options meet(void)
{
    wait_for_all();
    if (rank == 0) assert_ok(ebb_nccl_id(meeting->id));
    wait_for_all();
    return (ebb_nccl_options){.size = sizeof(ebb_nccl_options),
                              .device = own_gpu(),
                              .rank = rank,
                              .world_size = ranks,
                              .id = meeting->id};
}

static ebb_comm *create_comm(ebb_nccl_options options)
{
    ebb_comm *comm;
    assert_ok(ebb_nccl_comm_create(&options, &comm));
    return comm;
}

static void open_rank(trainer *self, const char *config, const char *cache, const ebb_comm *comm)
{
    *self = (trainer){.seed = (uint64_t)rank};
    ebb_open_options options = {.size = sizeof options, .comm = comm};
    assert_ok(trainer_try_open(self, config, cache, own_gpu(), &options));
}

static void await(const ebb_comm *comm, int channel, int state)
{
    while (state == EBB_COMM_PENDING) state = comm->poll(comm->context, channel);
    assert_int_equal(state, EBB_COMM_DONE);
}

/* ---- The communicator by itself ---- */

static size_t words_between(int from, int to, size_t scale)
{
    return (size_t)((from + 2 * to) % 3) * scale;
}

static void exchange_words(const ebb_comm *comm, size_t scale)
{
    uint32_t *sent, *received;
    uint64_t send_bytes[3], receive_bytes[3];
    assert_ok(ALLOC(sent, 6 * scale));
    assert_ok(ALLOC(received, 6 * scale));
    for (int peer = 0, at = 0; peer < ranks; peer++) {
        send_bytes[peer] = 4 * words_between(rank, peer, scale);
        receive_bytes[peer] = 4 * words_between(peer, rank, scale);
        for (uint32_t i = 0; i < send_bytes[peer] / 4; i++) sent[at++] = 100 * i + 10 * rank + peer;
    }
    await(comm, EBB_CHANNEL_CALLS,
          comm->all_to_all(comm->context, EBB_CHANNEL_CALLS, sent, send_bytes, received,
                           receive_bytes));
    for (int peer = 0, at = 0; peer < ranks; peer++)
        for (uint32_t i = 0; i < receive_bytes[peer] / 4; i++)
            assert_int_equal(received[at++], 100 * i + 10 * peer + rank);
    free(sent);
    free(received);
}

static void *check_on_this_thread(void *comm)
{
    const ebb_comm *own = comm;
    int64_t value = 0;
    await(own, EBB_CHANNEL_CHECK, own->all_reduce(own->context, EBB_CHANNEL_CHECK, &value, 1));
    return NULL;
}

/* The check is made on another thread than the trainer's. */
static void assert_check_follows(ebb_comm *comm, cudaStream_t trainer_stream)
{
    void *device, *host;
    assert_cuda(cudaMalloc(&device, 1));
    assert_cuda(cudaMallocHost(&host, 1));
    *(char *)host = 0;
    assert_cuda(cudaMemsetAsync(device, 7, 1, trainer_stream));
    assert_cuda(cudaMemcpyAsync(host, device, 1, cudaMemcpyDeviceToHost, trainer_stream));
    /* Late, so that the last rank's check runs at once: one that waits lets all streams run. */
    if (rank == ranks - 1) sleep_seconds(0.2);
    pthread_t checker;
    assert_int_equal(pthread_create(&checker, NULL, check_on_this_thread, comm), 0);
    pthread_join(checker, NULL);
    assert_int_equal(*(char *)host, 7);
    assert_cuda(cudaFree(device));
    assert_cuda(cudaFreeHost(host));
}

static void use_both_channels(void)
{
    ebb_comm *comm = create_comm(meet());
    for (size_t scale = 1; scale <= 40000; scale *= 200) {
        int64_t values[] = {rank + 1, -(INT64_C(1) << 40)};
        int check = comm->all_reduce(comm->context, EBB_CHANNEL_CHECK, values, 2);
        exchange_words(comm, scale);
        await(comm, EBB_CHANNEL_CHECK, check);
        assert_int_equal(values[0], ranks * (ranks + 1) / 2);
        assert_int_equal(values[1], -(INT64_C(1) << 40) * ranks);
    }
    assert_check_follows(comm, NULL);
    ebb_nccl_comm_destroy(comm);
#ifdef CUDA_EMULATION
    assert_int_equal(nccl_seen.aborts, 0);
    assert_int_equal(emulation_seen.allocations, 0);
#endif
}

static void sums_and_uneven_exchanges(void **state)
{
    (void)state;
    run_ranks(2, use_both_channels);
    if (gpus >= 3) run_ranks(3, use_both_channels);
}

/* Each rank sends each rank one byte: its own number, plus 1. */
static void assert_exchange_follows(ebb_comm *comm, cudaStream_t stream)
{
    const uint64_t sizes[] = {1, 1};
    char *device, *host;
    assert_cuda(cudaMalloc((void **)&device, 4));
    assert_cuda(cudaMallocHost((void **)&host, 2));
    assert_cuda(cudaMemsetAsync(device, rank + 1, 4, stream));
    await(comm, EBB_CHANNEL_CALLS,
          comm->all_to_all_device(comm->context, device, sizes, device + 2, sizes, stream));
    assert_cuda(cudaMemcpyAsync(host, device + 2, 2, cudaMemcpyDeviceToHost, stream));
    assert_cuda(cudaStreamSynchronize(stream));
    assert_memory_equal(host, "\1\2", 2);
    assert_cuda(cudaFree(device));
    assert_cuda(cudaFreeHost(host));
}

static void train_on_a_threads_own_stream(void)
{
    ebb_nccl_options options = meet();
    options.stream = cudaStreamPerThread;
    ebb_comm *comm = create_comm(options);
    assert_check_follows(comm, cudaStreamPerThread);
    assert_exchange_follows(comm, cudaStreamPerThread);
    ebb_nccl_comm_destroy(comm);
}

static void the_per_thread_stream_is_followed_from_any_thread(void **state)
{
    (void)state;
    run_ranks(2, train_on_a_threads_own_stream);
}

/* Only rank 0 starts anything, so both of its kernels wait for ever. */
static void abort_with_both_channels_busy(void)
{
    ebb_comm *comm = create_comm(meet());
    int64_t values[2] = {0};
    await(comm, EBB_CHANNEL_CALLS, comm->all_reduce(comm->context, EBB_CHANNEL_CALLS, values, 1));
    if (rank == 0) {
        for (int channel = EBB_CHANNEL_CALLS; channel <= EBB_CHANNEL_CHECK; channel++)
            assert_int_equal(comm->all_reduce(comm->context, channel, &values[channel], 1),
                             EBB_COMM_PENDING);
        comm->abort(comm->context);
        assert_cuda(cudaDeviceSynchronize());
        ebb_nccl_comm_destroy(comm);
    }
    wait_for_all();
}

static void an_abort_ends_both_channels(void **state)
{
    (void)state;
    run_ranks(2, abort_with_both_channels_busy);
}

/* ---- Stores ---- */

static const char CONFIG[] =
    "optimizer: {eps: 0.1}\n"
    "eviction: {check_interval: 2, spread: 2, action: drop, order: lfu, admit_after: 2,\n"
    "           triggers: {ID_COUNT: {above: 150}}}\n"
    "tables:\n"
    "  - {name: a, dim: 13, features: [x, {name: y, pooling: none}]}\n"
    "  - {name: b, dim: 6, dtype: bf16, optimizer: {type: adam}, pooling: mean}\n";

static const batch_recipe USUAL = {30, 4, .id_count = 300, .weights = true, .scores = true};

static trace train_rank(const char *cache, const ebb_comm *comm)
{
    trainer self;
    open_rank(&self, CONFIG, cache, comm);
    for (int step = 0; step < 12; step++) {
        batch_recipe recipe = USUAL;
        if (step % 4 == rank) recipe.samples = 0;
        drawn_batch batches[3];
        for (int i = 0; i < 2; i++) {
            recipe.no_touch = i == 1 && step % 4 == 3;
            trainer_forward(&self, &recipe, &batches[i]);
        }
        trainer_draw(&self, &recipe, 0, &batches[2]);
        assert_ok(ebb_lookup(self.store, &batches[2].input, &batches[2].output));
        if (step % 3 == 0) erase_own(self.store, "a", (const uint64_t[]){1, 2, 3, 4}, 4);
        ebb_gradient gradients[] = {batches[0].gradient, batches[1].gradient};
        if (step % 3 == 0) trainer_note_norm(&self, gradients, 1 + step % 2);
        assert_ok(ebb_backward(self.store, gradients, 1 + step % 2, 2));
        if (step % 2 == 0) assert_ok(ebb_release(self.store, gradients[1].batch));
        bool started;
        assert_ok(ebb_step(self.store, NULL, &started));
        trainer_settle(&self);
        trace_add(&self.results, &(float){started}, 1);
    }
    assert_true(trainer_table_stats(&self, "a").dropped > 0);
    trainer_note_rows(&self, 0, USUAL.id_count);
    trainer_close(&self, true);
    return self.results;
}

static void train_every_way(void)
{
    ebb_comm *nccl = create_comm(meet()), host_only = *nccl;
    host_only.all_to_all_device = NULL;
    trace cpu = train_rank(ON_CPU, nccl), gpu = train_rank("1MiB", nccl);
    assert_true(traces_agree(&cpu, &gpu, true));
    trace staged = train_rank("8KiB", &host_only);
    assert_true(traces_are_identical(&gpu, &staged));

    ebb_comm *mixed = create_comm((ebb_nccl_options){
        .size = sizeof(ebb_nccl_options), .device = own_gpu(), .host = &host_only});
    trace over_host = train_rank("16KiB", mixed);
    assert_true(traces_are_identical(&gpu, &over_host));
    ebb_nccl_comm_destroy(mixed);
    ebb_nccl_comm_destroy(nccl);
}

static void routed_training_matches_the_cpu(void **state)
{
    (void)state;
    run_ranks(2, train_every_way);
    if (gpus >= 3) run_ranks(3, train_every_way);
}

static trace train_over_disk(const ebb_comm *comm, bool prefetches)
{
    trainer self;
    open_rank(&self,
              "{eviction: {check_interval: 1, triggers: {ID_COUNT: {above: 40}}},\n"
              " tables: [{name: a, dim: 4}, {name: b, dim: 5}]}",
              "8KiB", comm);
    drawn_batch batches[10];
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        trainer_draw(&self, &USUAL, 0, &batches[i]);
        trainer_draw_gradient(&self, 0, &batches[i]);
    }
    for (drawn_batch *batch = batches; batch + 1 < batches + COUNT_OF(batches); batch++) {
        if (prefetches) assert_ok(ebb_prefetch(self.store, &batch[1].input));
        assert_ok(ebb_forward(self.store, &batch->input, &batch->output, &batch->gradient.batch));
        assert_ok(ebb_backward(self.store, &batch->gradient, 1, 1));
        assert_ok(ebb_step(self.store, NULL, NULL));
    }
    assert_true(trainer_table_stats(&self, "b").disk_reads > 0);
    trainer_close(&self, true);
    return self.results;
}

static ebb_comm counted;
static uint64_t host_bytes_sent, host_exchanges;

static int count_and_exchange(void *context, int channel, const void *send,
                              const uint64_t *send_bytes, void *receive,
                              const uint64_t *receive_bytes)
{
    host_exchanges++;
    host_bytes_sent += send_bytes[(rank + 1) % ranks];
    return counted.all_to_all(context, channel, send, send_bytes, receive, receive_bytes);
}

static void train_with_and_without_prefetch(void)
{
    ebb_comm *nccl = create_comm(meet()), counting = counted = *nccl;
    counting.all_to_all = count_and_exchange;
    trace plain = train_over_disk(&counting, false);
    uint64_t without_hints = host_bytes_sent;
    trace prefetched = train_over_disk(&counting, true);
    assert_true(traces_are_identical(&plain, &prefetched));
    /* At least 5 steps' worth of 20 hints, of 16 bytes. */
    assert_true(host_bytes_sent - 2 * without_hints > 5 * 20 * 16);
    ebb_nccl_comm_destroy(nccl);
}

static void prefetched_ids_reach_their_owners(void **state)
{
    (void)state;
    run_ranks(3, train_with_and_without_prefetch);
}

static void count_exchanges(void)
{
    ebb_comm *nccl = create_comm(meet()), counting = counted = *nccl;
    counting.all_to_all = count_and_exchange;
    trainer self;
    open_rank(&self, "tables: [{name: a, dim: 4}, {name: b, dim: 5}]", "1MiB", &counting);
    batch_recipe recipe = {.samples = 200, .longest_bag = 4, .id_count = 60};
    trainer_run(&self, &recipe, 2);
    drawn_batch batches[6];
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        trainer_draw(&self, &recipe, 0, &batches[i]);
        trainer_draw_gradient(&self, 0, &batches[i]);
    }
    for (drawn_batch *batch = batches; batch + 1 < batches + COUNT_OF(batches); batch++) {
        uint64_t before = host_exchanges;
        assert_ok(ebb_prefetch(self.store, &batch[1].input));
        batch->input.prefetched = true;
        assert_ok(ebb_forward(self.store, &batch->input, &batch->output, &batch->gradient.batch));
        assert_ok(ebb_backward(self.store, &batch->gradient, 1, 1));
        assert_ok(ebb_step(self.store, NULL, NULL));
        assert_int_equal(host_exchanges - before, 3);
    }
    trainer_discard(&self);
    ebb_nccl_comm_destroy(nccl);
}

static void a_step_takes_three_exchanges_on_the_host(void **state)
{
    (void)state;
    run_ranks(2, count_exchanges);
}

static void err_on_one_rank(void)
{
    ebb_comm *comm = create_comm(meet());
    trainer self;
    open_rank(&self, CONFIG, "1MiB", comm);
    drawn_batch batch;
    trainer_draw(&self, &USUAL, 0, &batch);
    batch.input.num_ids -= rank == 1;
    assert_refused(ebb_forward(self.store, &batch.input, &batch.output, &batch.gradient.batch),
                   EBB_INVALID_ARGUMENT, "offsets[90]");
    assert_int_equal(trainer_table_stats(&self, "a").rows_in_memory, 0);

    batch.input.num_ids += rank == 1;
    batch.input.no_touch = rank == 0;
    assert_refused(ebb_forward(self.store, &batch.input, &batch.output, &batch.gradient.batch),
                   EBB_RANK_MISMATCH, "");

    trainer_forward(&self, &USUAL, &batch);
    for (int unpooled = 0; unpooled < 2; unpooled++) {
        const float *spoiled = unpooled ? batch.row_grads[1] : batch.gradient.pooled;
        assert_cuda(cudaDeviceSynchronize());
        if (rank == 0)
            assert_cuda(
                cudaMemcpy((void *)spoiled, &(float){NAN}, sizeof(float), cudaMemcpyHostToDevice));
        assert_cuda(cudaDeviceSynchronize());
        assert_refused(ebb_backward(self.store, &batch.gradient, 1, 1), EBB_NOT_FINITE,
                       "not finite");
        trainer_draw_gradient(&self, 0, &batch);
    }
    assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));

    assert_refused(rank == 0 ? ebb_lookup(self.store, &batch.input, &batch.output)
                             : ebb_evict(self.store),
                   EBB_RANK_MISMATCH, "lookup");
    trainer_close(&self, false);

    ebb_open_options options = {.size = sizeof options, .comm = comm};
    assert_refused(
        trainer_try_open(&self, CONFIG, rank == 0 ? ON_CPU : "1MiB", own_gpu(), &options),
        EBB_RANK_MISMATCH, "GPU");
    assert_refused(
        trainer_try_open(&self, CONFIG, rank == 0 ? "4000GiB" : "1MiB", own_gpu(), &options),
        EBB_NO_MEMORY, "memory.device");
    ebb_nccl_comm_destroy(comm);
}

static void one_ranks_fault_is_an_error_on_all(void **state)
{
    (void)state;
    run_ranks(3, err_on_one_rank);
}

static const char *routing;

/* The last rank stops taking part, but stays alive, as a stuck process would. */
static void outlast_a_stuck_rank(void)
{
    char config[256];
    (void)snprintf(config, sizeof config,
                   "{timeout: %ds, routing: %s, eviction: {check_interval: 4, check_lag: 3},\n"
                   " tables: [{name: a, dim: 4}]}",
                   TIMEOUT_SECONDS, routing);
    ebb_comm *comm = create_comm(meet());
    trainer self;
    wait_for_all();
    open_rank(&self, config, "1MiB", comm);
    self.streams[0] = NULL; /* the stream that the communicator was given */
    drawn_batch batch;
    trainer_draw(&self, &USUAL, 0, &batch);
    if (rank < ranks - 1) {
        ebb_status result = EBB_OK;
        for (int step = 0; step < 10 && result == EBB_OK; step++) {
            result = ebb_forward(self.store, &batch.input, &batch.output, &batch.gradient.batch);
            if (result == EBB_OK) result = ebb_step(self.store, NULL, NULL);
        }
        assert_refused(result, EBB_TIMEOUT, "in forward");
        /* These would wait for ever, had NCCL's kernel not been aborted. */
        assert_cuda(cudaDeviceSynchronize());
        trainer_note_rows(&self, 0, 10);
        assert_ok(ebb_close(self.store, false));
        ebb_nccl_comm_destroy(comm);
    }
    wait_for_all();
}

static void a_stuck_rank_gives_the_others_a_timeout(void **state)
{
    (void)state;
    routing = "caller";
    run_ranks(2, outlast_a_stuck_rank);
    routing = "auto";
    run_ranks(3, outlast_a_stuck_rank);
}

/* Leaves a kernel of NCCL's waiting on the default stream, as one of the trainer's own would. */
static void start_a_lone_collective(ebb_comm *comm)
{
    static int64_t value;
    assert_int_equal(comm->all_reduce(comm->context, EBB_CHANNEL_CHECK, &value, 1),
                     EBB_COMM_PENDING);
}

/* Calls that have to allocate and free, on a stream that nothing holds up. */
static void outgrow_every_array(trainer *self, drawn_batch *large, drawn_batch *faulty)
{
    assert_ok(ebb_prefetch(self->store, &large->input));
    assert_ok(ebb_forward(self->store, &large->input, &large->output, &large->gradient.batch));
    assert_ok(ebb_backward(self->store, &large->gradient, 1, 1));
    faulty->input.num_ids--;
    assert_refused(ebb_lookup(self->store, &faulty->input, &faulty->output), EBB_INVALID_ARGUMENT,
                   "offsets");
    trainer_note_rows(self, 0, 5000);
}

static bool closes_behind_it; /* the store's last work follows the stuck kernel */

/* The store cannot abort the trainer's kernel, so it must never wait for the whole device. */
static void work_beside_a_stuck_kernel(void)
{
    ebb_comm *trainers = create_comm(meet()), comm = *create_comm(meet());
    comm.abort = NULL; /* as with PyTorch's process groups */
    char config[128];
    (void)snprintf(config, sizeof config,
                   "{timeout: %ds, routing: caller, tables: [{name: a, dim: 64}]}",
                   TIMEOUT_SECONDS);
    trainer self;
    wait_for_all();
    open_rank(&self, config, "16MiB", &comm);
    trainer_run(&self, &USUAL, 1);
    drawn_batch large, faulty, last;
    trainer_forward(&self, &USUAL, &last);
    trainer_draw(&self, &(batch_recipe){1000, 4, .id_count = 5000}, 0, &large);
    trainer_draw_gradient(&self, 0, &large);
    trainer_draw(&self, &USUAL, 0, &faulty);
    assert_cuda(cudaDeviceSynchronize());
    wait_for_all();
    if (rank == 0) {
        alarm(30 * TIMEOUT_SECONDS); /* a hang ends the rank */
        start_a_lone_collective(trainers);
        outgrow_every_array(&self, &large, &faulty);
        last.gradient.stream = NULL;
        if (closes_behind_it) assert_ok(ebb_backward(self.store, &last.gradient, 1, 1));
        assert_ok(ebb_close(self.store, false));
    }
    wait_for_all();
}

static void no_call_waits_for_a_stuck_kernel_to_free_memory(void **state)
{
    (void)state;
    run_ranks(2, work_beside_a_stuck_kernel);
    closes_behind_it = true;
    run_ranks(2, work_beside_a_stuck_kernel);
}

static void wait_for_an_absent_rank(void)
{
    ebb_nccl_options options = meet();
    options.timeout_seconds = 0.2;
    ebb_comm *comm;
    if (rank == 0)
        assert_refused(ebb_nccl_comm_create(&options, &comm), EBB_TIMEOUT, "did not join");
    options.rank = 2;
    assert_refused(ebb_nccl_comm_create(&options, &comm), EBB_INVALID_ARGUMENT, "no rank 2");
    options.id = NULL;
    assert_refused(ebb_nccl_comm_create(&options, &comm), EBB_INVALID_ARGUMENT, "ebb_nccl_id");
}

static void creation_fails_cleanly(void **state)
{
    (void)state;
    run_ranks(2, wait_for_an_absent_rank);
}

#ifdef CUDA_EMULATION
static void watch_nccl(void)
{
    ebb_comm *comm = create_comm(meet());
    trainer self;
    open_rank(&self, "{eviction: {check_interval: 2}, tables: [{name: a, dim: 256}]}", "1MiB",
              comm);
    drawn_batch batch;
    trainer_forward(&self, &USUAL, &batch);
    assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));

    /* Rows and gradients go from GPU to GPU, and the check takes one CTA. */
    emulation_counters bus = emulation_seen;
    nccl_counters before = nccl_seen;
    for (int step = 0; step < 4; step++) {
        assert_ok(ebb_forward(self.store, &batch.input, &batch.output, &batch.gradient.batch));
        assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
        assert_ok(ebb_step(self.store, NULL, NULL));
    }
    uint64_t sent = nccl_seen.bytes_sent - before.bytes_sent;
    assert_true(sent > 4 * 2 * 30 * 1024);
    assert_true(emulation_seen.bytes_to_host - bus.bytes_to_host < sent / 20);
    assert_true(nccl_seen.one_cta_all_reduces - before.one_cta_all_reduces >= 2);

    assert_ok(ebb_evict(self.store));
    wait_for_all();
    nccl_planted_error = ncclSystemError;
    assert_refused(ebb_lookup(self.store, &batch.input, &batch.output), EBB_COMM_ERROR,
                   "unhandled system error");
    assert_int_equal(nccl_seen.aborts, 2);
    trainer_close(&self, false);
    ebb_nccl_comm_destroy(comm);
}

/* The first rank has no room for the other's many keys, and then none for the usual few. */
static void run_out_twice(void)
{
    ebb_comm *comm = create_comm(meet());
    trainer self;
    open_rank(&self, "tables: [{name: a, dim: 4}]", "1MiB", comm);
    batch_recipe few = {20, 4, .id_count = 60}, many = {2000, 4, .id_count = 60000};
    trainer_run(&self, &few, 3);
    for (int call = 0; call < 2; call++) {
        drawn_batch batch;
        trainer_draw(&self, call == 0 && rank == 1 ? &many : &few, 0, &batch);
        emulation_planted.fail_allocation = rank == 0;
        assert_refused(ebb_lookup(self.store, &batch.input, &batch.output), EBB_NO_MEMORY, "GPU");
    }
    trainer_run(&self, &few, 1);
    trainer_discard(&self);
    ebb_nccl_comm_destroy(comm);
}

static void a_lack_of_room_for_keys_is_an_error_on_all(void **state)
{
    (void)state;
    run_ranks(2, run_out_twice);
}

static void launch_slowly(void)
{
    ebb_comm *comm = create_comm(meet());
    nccl_planted_launch_seconds = 0.1;
    int64_t values[2] = {1, 2};
    int call = comm->all_reduce(comm->context, EBB_CHANNEL_CALLS, &values[0], 1);
    int check = comm->all_reduce(comm->context, EBB_CHANNEL_CHECK, &values[1], 1);
    /* The trainer may now start a collective of its own. */
    assert_int_equal(nccl_seen.unlaunched, 0);
    await(comm, EBB_CHANNEL_CALLS, call);
    await(comm, EBB_CHANNEL_CHECK, check);
    assert_true(values[0] == ranks && values[1] == 2 * ranks);
    ebb_nccl_comm_destroy(comm);
}

static void use_an_old_nccl(void)
{
    ebb_nccl_options options = meet();
    ebb_comm *host = create_comm(options), *comm;
    nccl_planted_version = NCCL_VERSION(2, 21, 5);
    assert_refused(ebb_nccl_comm_create(&options, &comm), EBB_DEVICE_ERROR, "this is 2.21.");
    options.host = host;
    comm = create_comm(options);
    assert_exchange_follows(comm, NULL);
    ebb_nccl_comm_destroy(comm);
    ebb_nccl_comm_destroy(host);
}

static void an_nccl_that_cannot_abort_in_a_group_needs_a_host(void **state)
{
    (void)state;
    run_ranks(2, use_an_old_nccl);
}

static void nothing_overtakes_a_slow_launch(void **state)
{
    (void)state;
    run_ranks(2, launch_slowly);
}

static void what_nccl_carries_and_its_errors(void **state)
{
    (void)state;
    run_ranks(2, watch_nccl);
}
#endif

/* In a child, so that the ranks are the first to load it. */
static void require_nccl(void)
{
    pid_t child = fork();
    if (child == 0) _exit(!dlopen("libnccl.so.2", RTLD_LAZY));
    int result = 0;
    waitpid(child, &result, 0);
    if (result == 0) return;
    printf("Skipped: this test needs libnccl.so.2.\n");
    exit(SKIPPED);
}

int main(void)
{
    require_gpu();
    require_nccl();
    gpus = gpu_count();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_and_uneven_exchanges),
        cmocka_unit_test(the_per_thread_stream_is_followed_from_any_thread),
        cmocka_unit_test(an_abort_ends_both_channels),
        cmocka_unit_test(creation_fails_cleanly),
        cmocka_unit_test(routed_training_matches_the_cpu),
        cmocka_unit_test(prefetched_ids_reach_their_owners),
        cmocka_unit_test(a_step_takes_three_exchanges_on_the_host),
        cmocka_unit_test(one_ranks_fault_is_an_error_on_all),
        cmocka_unit_test(a_stuck_rank_gives_the_others_a_timeout),
        cmocka_unit_test(no_call_waits_for_a_stuck_kernel_to_free_memory),
#ifdef CUDA_EMULATION
        cmocka_unit_test(an_nccl_that_cannot_abort_in_a_group_needs_a_host),
        cmocka_unit_test(a_lack_of_room_for_keys_is_an_error_on_all),
        cmocka_unit_test(nothing_overtakes_a_slow_launch),
        cmocka_unit_test(what_nccl_carries_and_its_errors),
#endif
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Each channel has a non-blocking NCCL communicator of its own, which can therefore be aborted.
 *
 * NCCL kernels wait for their peers while they hold part of the GPU, so the kernels of two
 * communicators can deadlock unless all ranks run them in one order. Every operation here therefore
 * follows the trainer's stream, and the trainer's stream follows it. */
#include "tbe/comm/nccl.cuh"

#include "tbe/comm/nccl_library.cuh"

#include <sched.h>
#include <stdio.h>

enum { CHANNELS = 2 };
static_assert(CHANNELS * sizeof(ncclUniqueId) == EBB_NCCL_ID_BYTES, "an id for each channel");

enum phase { IDLE, LAUNCHING, RUNNING };

struct nccl_channel {
    ncclComm_t comm;
    cudaStream_t own_stream;
    cudaEvent_t marker;

    /* For operations on host buffers. */
    device_array<char> device_staging;
    pinned_array<char> host_staging;

    phase state;
    cudaStream_t stream;
    void *result; /* in host memory */
    size_t result_at, result_bytes;
};

struct nccl_comm {
    ebb_comm table;
    ebb_comm host; /* all_reduce is null if there is none */
    int device;
    cudaStream_t trainer;
    double timeout_seconds;
    nccl_channel channels[CHANNELS];
    bool failed; /* the failure was NCCL's, not the host communicator's */
    char message[STATUS_MESSAGE_SIZE];
};

static status nccl_status(ncclResult_t result, const char *call)
{
    if (result == ncclSuccess || result == ncclInProgress) return STATUS_OK;
    return FAIL(STATUS_COMM_ERROR, "NCCL error in %s: %s", call, nccl.GetErrorString(result));
}

/* Waits at most `seconds` for NCCL's own threads to finish the last call. */
static status await_nccl(ncclComm_t comm, double seconds, bool *ready)
{
    for (double start = monotonic_seconds();; sched_yield()) {
        ncclResult_t state;
        TRY(nccl_status(nccl.CommGetAsyncError(comm, &state), "ncclCommGetAsyncError"));
        *ready = state == ncclSuccess;
        if (state != ncclInProgress || monotonic_seconds() - start >= seconds)
            return nccl_status(state, "an operation under way");
    }
}

/* cudaStreamPerThread differs by thread, and NCCL launches from a thread of its own. The legacy
 * stream is in order with every thread's. */
static cudaStream_t stream_for_any_thread(void *stream)
{
    return stream == cudaStreamPerThread ? cudaStreamLegacy : static_cast<cudaStream_t>(stream);
}

/* ---- Operations ---- */

/* Puts `sent` at the start of the device's staging. The result is to appear at `result_at`. */
static status stage(nccl_channel *channel, const void *sent, size_t sent_bytes, void *result,
                    size_t result_at, size_t result_bytes)
{
    size_t bytes = MAX(sent_bytes, result_at + result_bytes);
    TRY(channel->host_staging.reserve(bytes));
    TRY(channel->device_staging.reserve_bytes(channel->stream, bytes));
    channel->result = result;
    channel->result_at = result_at;
    channel->result_bytes = result_bytes;
    if (sent_bytes == 0) return STATUS_OK;
    memcpy(channel->host_staging.data(), sent, sent_bytes);
    CUDA_TRY(cudaMemcpyAsync(channel->device_staging.data(), channel->host_staging.data(),
                             sent_bytes, cudaMemcpyHostToDevice, channel->stream));
    return STATUS_OK;
}

/* Nothing may join the stream until NCCL's kernel is on it. */
static status finish_launch(nccl_comm *self, nccl_channel *channel)
{
    if (channel->result_bytes > 0)
        CUDA_TRY(cudaMemcpyAsync(channel->host_staging.data() + channel->result_at,
                                 channel->device_staging.data() + channel->result_at,
                                 channel->result_bytes, cudaMemcpyDeviceToHost, channel->stream));
    CUDA_TRY(cudaEventRecord(channel->marker, channel->stream));
    CUDA_TRY(cudaStreamWaitEvent(self->trainer, channel->marker, 0));
    channel->state = RUNNING;
    return STATUS_OK;
}

static status advance(nccl_comm *self, nccl_channel *channel, double patience)
{
    bool ready;
    TRY(await_nccl(channel->comm, patience, &ready));
    if (channel->state == LAUNCHING) return ready ? finish_launch(self, channel) : STATUS_OK;

    cudaError_t result = cudaEventQuery(channel->marker);
    if (result == cudaErrorNotReady) {
        (void)cudaGetLastError();
        return STATUS_OK;
    }
    TRY(cuda_status(result, "work on NCCL's stream"));
    if (channel->result_bytes > 0)
        memcpy(channel->result, channel->host_staging.data() + channel->result_at,
               channel->result_bytes);
    channel->state = IDLE;
    return STATUS_OK;
}

/* NCCL launches from a thread of its own: in microseconds, unless it first has to connect. Until
 * then, nothing can be made to follow the operation. */
static status await_launch(nccl_comm *self, nccl_channel *channel)
{
    if (channel->state == LAUNCHING) TRY(advance(self, channel, self->timeout_seconds));
    if (channel->state != LAUNCHING) return STATUS_OK;
    return FAIL(STATUS_TIMEOUT, "NCCL did not start an operation within %g s",
                self->timeout_seconds);
}

static status begin(nccl_comm *self, nccl_channel *channel, cudaStream_t stream)
{
    if (!channel->comm) return FAIL(STATUS_COMM_ERROR, "the NCCL communicator was aborted");
    for (nccl_channel &earlier : self->channels) TRY(await_launch(self, &earlier));
    channel->state = LAUNCHING;
    channel->stream = stream;
    channel->result_bytes = 0;
    return stream_follow(stream, self->trainer, channel->marker);
}

/* A check must be launched before this returns, so that the trainer's next collective follows the
 * check on every rank. The store itself polls other operations to their end.
 */
static status end(nccl_comm *self, nccl_channel *channel)
{
    return channel == &self->channels[EBB_CHANNEL_CHECK] ? await_launch(self, channel)
                                                         : advance(self, channel, 0);
}

/* ncclAlltoAll takes only equal parts. */
static status send_and_receive(nccl_comm *self, nccl_channel *channel, const char *send,
                               const uint64_t *send_bytes, char *receive,
                               const uint64_t *receive_bytes)
{
    TRY(nccl_status(nccl.GroupStart(), "ncclGroupStart"));
    status result = STATUS_OK;
    for (int peer = 0; peer < self->table.world_size && result == STATUS_OK; peer++) {
        if (send_bytes[peer] > 0)
            result = nccl_status(
                nccl.Send(send, send_bytes[peer], ncclUint8, peer, channel->comm, channel->stream),
                "ncclSend");
        if (receive_bytes[peer] > 0 && result == STATUS_OK)
            result = nccl_status(nccl.Recv(receive, receive_bytes[peer], ncclUint8, peer,
                                           channel->comm, channel->stream),
                                 "ncclRecv");
        send += send_bytes[peer];
        receive += receive_bytes[peer];
    }
    ncclResult_t ended = nccl.GroupEnd();
    TRY(result);
    TRY(nccl_status(ended, "ncclGroupEnd"));
    return end(self, channel);
}

static status start_all_reduce(nccl_comm *self, nccl_channel *channel, int64_t *values,
                               size_t count)
{
    TRY(begin(self, channel, channel->own_stream));
    TRY(stage(channel, values, count * sizeof *values, values, 0, count * sizeof *values));
    char *staged = channel->device_staging.data();
    TRY(nccl_status(
        nccl.AllReduce(staged, staged, count, ncclInt64, ncclSum, channel->comm, channel->stream),
        "ncclAllReduce"));
    return end(self, channel);
}

static size_t total(const nccl_comm *self, const uint64_t *bytes)
{
    size_t sum = 0;
    for (int peer = 0; peer < self->table.world_size; peer++) sum += bytes[peer];
    return sum;
}

/* ---- The callbacks ---- */

template <typename Step>
static int run_callback(nccl_comm *self, nccl_channel *channel, Step step)
{
    device_scope scope;
    status result = scope.enter(self->device);
    if (result == STATUS_OK) result = step();
    if (result == STATUS_OK) return channel->state == IDLE ? EBB_COMM_DONE : EBB_COMM_PENDING;
    snprintf(self->message, sizeof self->message, "%s", status_message());
    self->failed = true;
    channel->state = IDLE;
    return EBB_COMM_FAILED;
}

static int all_reduce(void *context, int index, int64_t *values, size_t count)
{
    nccl_comm *self = static_cast<nccl_comm *>(context);
    if (self->host.all_reduce)
        return self->host.all_reduce(self->host.context, index, values, count);
    nccl_channel *channel = &self->channels[index];
    return run_callback(self, channel,
                        [&] { return start_all_reduce(self, channel, values, count); });
}

static int all_to_all(void *context, int index, const void *send, const uint64_t *send_bytes,
                      void *receive, const uint64_t *receive_bytes)
{
    nccl_comm *self = static_cast<nccl_comm *>(context);
    if (self->host.all_reduce)
        return self->host.all_to_all(self->host.context, index, send, send_bytes, receive,
                                     receive_bytes);
    nccl_channel *channel = &self->channels[index];
    return run_callback(self, channel, [&] {
        size_t sent = total(self, send_bytes), result_at = round_up(sent, 16);
        TRY(begin(self, channel, channel->own_stream));
        TRY(stage(channel, send, sent, receive, result_at, total(self, receive_bytes)));
        char *staged = channel->device_staging.data();
        return send_and_receive(self, channel, staged, send_bytes, staged + result_at,
                                receive_bytes);
    });
}

static int all_to_all_device(void *context, const void *send, const uint64_t *send_bytes,
                             void *receive, const uint64_t *receive_bytes, void *stream)
{
    nccl_comm *self = static_cast<nccl_comm *>(context);
    nccl_channel *channel = &self->channels[EBB_CHANNEL_CALLS];
    return run_callback(self, channel, [&] {
        TRY(begin(self, channel, stream_for_any_thread(stream)));
        return send_and_receive(self, channel, static_cast<const char *>(send), send_bytes,
                                static_cast<char *>(receive), receive_bytes);
    });
}

static int poll_channel(void *context, int index)
{
    nccl_comm *self = static_cast<nccl_comm *>(context);
    nccl_channel *channel = &self->channels[index];
    if (channel->state != IDLE)
        return run_callback(self, channel, [&] { return advance(self, channel, 0); });
    return self->host.all_reduce ? self->host.poll(self->host.context, index) : EBB_COMM_FAILED;
}

/* Ends the kernels that wait for other ranks, and so frees the trainer's stream. Both channels
 * abort in one NCCL group, because a single abort waits for the device, and so for the other
 * channel's kernel. */
static void abort_nccl(nccl_comm *self)
{
    if (!self->channels[EBB_CHANNEL_CALLS].comm) return;
    device_scope scope;
    (void)scope.enter(self->device);
    (void)nccl.GroupStart();
    for (nccl_channel &channel : self->channels) {
        if (channel.comm) (void)nccl.CommAbort(channel.comm);
        channel.comm = nullptr;
        channel.state = IDLE;
    }
    (void)nccl.GroupEnd();
}

static void abort_all(void *context)
{
    nccl_comm *self = static_cast<nccl_comm *>(context);
    abort_nccl(self);
    if (self->host.abort) self->host.abort(self->host.context);
}

static const char *last_error(void *context)
{
    nccl_comm *self = static_cast<nccl_comm *>(context);
    return !self->failed && self->host.error ? self->host.error(self->host.context) : self->message;
}

/* ---- Creation ---- */

static status not_joined(const nccl_comm *self)
{
    return FAIL(STATUS_TIMEOUT, "the other ranks did not join the NCCL communicator within %g s",
                self->timeout_seconds);
}

static status sum_and_wait(nccl_comm *self, int index, int64_t *values, size_t count)
{
    double start = monotonic_seconds();
    int state = all_reduce(self, index, values, count);
    for (; state == EBB_COMM_PENDING; state = poll_channel(self, index)) {
        if (monotonic_seconds() - start > self->timeout_seconds) return not_joined(self);
        sched_yield();
    }
    if (state == EBB_COMM_DONE) return STATUS_OK;
    return FAIL(STATUS_COMM_ERROR, "could not set up NCCL: %s", last_error(self));
}

/* Rank 0 sends the id, and all learn whether any rank has failed so far. */
static status share_id(nccl_comm *self, status so_far, ncclUniqueId *id)
{
    enum { WORDS = sizeof *id / sizeof(int64_t) };
    int64_t *values; /* on the heap, as an abandoned operation may write to it at any time */
    TRY(ALLOC(values, WORDS + 1));
    if (so_far == STATUS_OK && self->table.rank == 0) {
        so_far = nccl_status(nccl.GetUniqueId(id), "ncclGetUniqueId");
        memcpy(values, id, sizeof *id);
    }
    values[WORDS] = so_far != STATUS_OK;
    TRY(sum_and_wait(self, EBB_CHANNEL_CALLS, values, WORDS + 1));
    memcpy(id, values, sizeof *id);
    int64_t failures = values[WORDS];
    free(values);
    TRY(so_far);
    return failures ? FAIL(STATUS_COMM_ERROR, "another rank could not set up NCCL") : STATUS_OK;
}

static status join(nccl_comm *self, int index, const ncclUniqueId *id)
{
    nccl_channel *channel = &self->channels[index];
    CUDA_TRY(cudaStreamCreateWithFlags(&channel->own_stream, cudaStreamNonBlocking));
    CUDA_TRY(cudaEventCreateWithFlags(&channel->marker, cudaEventDisableTiming));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (index == EBB_CHANNEL_CHECK) config.minCTAs = config.maxCTAs = 1;
    TRY(nccl_status(nccl.CommInitRankConfig(&channel->comm, self->table.world_size, *id,
                                            self->table.rank, &config),
                    "ncclCommInitRankConfig"));
    bool ready;
    TRY(await_nccl(channel->comm, self->timeout_seconds, &ready));
    return ready ? STATUS_OK : not_joined(self);
}

/* abort_nccl could hang with two communicators, were their aborts not grouped. */
static status require_group_abort()
{
    int version;
    TRY(nccl_status(nccl.GetVersion(&version), "ncclGetVersion"));
    if (version >= NCCL_VERSION(2, 22, 0)) return STATUS_OK;
    return FAIL(STATUS_DEVICE_ERROR,
                "without `host`, an NCCL communicator needs NCCL 2.22 or newer to get past a dead "
                "rank, but this is %d.%d. Upgrade NCCL, or pass a host communicator",
                version / 10000, version / 100 % 100);
}

static status connect_ranks(nccl_comm *self, const void *given_id)
{
    device_scope scope;
    status entered = device_exists(self->device);
    if (entered == STATUS_OK) entered = nccl_load();
    if (entered == STATUS_OK) entered = scope.enter(self->device);
    ncclUniqueId ids[CHANNELS] = {};
    if (self->host.all_reduce) {
        TRY(share_id(self, entered, ids));
        return join(self, EBB_CHANNEL_CALLS, ids);
    }
    TRY(entered);
    TRY(require_group_abort());
    memcpy(ids, given_id, sizeof ids);
    for (int i = 0; i < CHANNELS; i++) TRY(join(self, i, &ids[i]));
    /* NCCL connects at first use, which the first check should not have to wait for. */
    int64_t nothing = 0;
    return sum_and_wait(self, EBB_CHANNEL_CHECK, &nothing, 1);
}

status nccl_make_id(void *id)
{
    ncclUniqueId ids[CHANNELS];
    TRY(nccl_load());
    for (ncclUniqueId &each : ids) TRY(nccl_status(nccl.GetUniqueId(&each), "ncclGetUniqueId"));
    memcpy(id, ids, sizeof ids);
    return STATUS_OK;
}

static void free_comm(nccl_comm *self)
{
    for (nccl_channel &channel : self->channels) {
        if (channel.own_stream) (void)cudaStreamSynchronize(channel.own_stream);
        if (channel.own_stream) (void)cudaStreamDestroy(channel.own_stream);
        if (channel.marker) (void)cudaEventDestroy(channel.marker);
    }
    destroy(self);
    free_spare_pinned_memory(); /* ending an NCCL communicator waits for the device anyway */
}

status nccl_create(const ebb_nccl_options *options, ebb_comm **comm)
{
    nccl_comm *self;
    TRY(create(&self));
    never_wait_to_free();
    if (options->host) self->host = *options->host;
    self->table.size = sizeof(ebb_comm);
    self->table.context = self;
    self->table.rank = options->rank;
    self->table.world_size = options->world_size;
    self->table.all_reduce = all_reduce;
    self->table.all_to_all = all_to_all;
    self->table.poll = poll_channel;
    self->table.abort = abort_all;
    self->table.error = last_error;
    self->table.all_to_all_device = all_to_all_device;
    self->device = options->device;
    self->trainer = stream_for_any_thread(options->stream);
    self->timeout_seconds = options->timeout_seconds;
    status result = connect_ranks(self, options->id);
    if (result == STATUS_OK) {
        *comm = &self->table;
        return STATUS_OK;
    }
    snprintf(self->message, sizeof self->message, "%s", status_message());
    abort_nccl(self);
    status_set_message("%s", self->message);
    free_comm(self);
    return result;
}

/* Waits until what this rank has sent has reached the other ranks. */
static bool finalize(nccl_comm *self, nccl_channel *channel)
{
    bool ready = false;
    if (nccl_status(nccl.CommFinalize(channel->comm), "ncclCommFinalize") == STATUS_OK)
        (void)await_nccl(channel->comm, self->timeout_seconds, &ready);
    return ready;
}

void nccl_destroy(ebb_comm *comm)
{
    nccl_comm *self = static_cast<nccl_comm *>(comm->context);
    device_scope scope;
    (void)scope.enter(self->device);
    bool clean = !self->failed;
    for (nccl_channel &channel : self->channels) clean &= channel.state == IDLE;
    for (nccl_channel &channel : self->channels)
        if (clean && channel.comm) clean = finalize(self, &channel);
    if (!clean) abort_nccl(self);
    for (nccl_channel &channel : self->channels)
        if (channel.comm) (void)nccl.CommDestroy(channel.comm);
    free_comm(self);
}

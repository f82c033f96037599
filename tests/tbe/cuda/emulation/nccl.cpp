/* A stand-in for NCCL's non-blocking communicators. A unique id names a file, which the ranks map;
 * it holds a small ring for each pair of ranks. As in NCCL, a call returns ncclInProgress and its
 * work reaches the stream only later, where it blocks the stream until the peers take part.
 *
 * What could deadlock in NCCL is fatal here: a call while another communicator has yet to launch,
 * and an abort outside a group while another communicator's kernel runs. */
#include "nccl.h"
#include "device.h"

#include <atomic>
#include <chrono>
#include <fcntl.h>
#include <memory>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

nccl_counters nccl_seen;
ncclResult_t nccl_planted_error;
int nccl_planted_version = NCCL_VERSION(2, 22, 0);
double nccl_planted_launch_seconds;

namespace
{
constexpr int MOST_RANKS = 4;
constexpr size_t RING_BYTES = 1 << 16;

struct ring {
    std::atomic<uint64_t> written, read;
    char bytes[RING_BYTES];
};

struct meeting {
    std::atomic<int> arrived;
    ring rings[MOST_RANKS][MOST_RANKS]; /* from, to */
};

/* One direction of one pair. Its size travels first, so that a mismatch is caught. */
struct transfer {
    ring *through;
    bool sends;
    char *data;
    uint64_t bytes;
    uint64_t moved = 0, announced = 0;

    bool advance()
    {
        std::atomic<uint64_t> &mine = sends ? through->written : through->read;
        uint64_t at = mine, limit = sends ? through->read + RING_BYTES : through->written.load();
        if (sends) announced = bytes;
        for (; at < limit && moved < sizeof bytes + bytes; at++, moved++) {
            char &shared = through->bytes[at % RING_BYTES];
            char &local = moved < sizeof bytes ? reinterpret_cast<char *>(&announced)[moved]
                                               : data[moved - sizeof bytes];
            (sends ? shared : local) = sends ? local : shared;
        }
        mine = at;
        if (moved >= sizeof bytes && announced != bytes)
            emulation::die("a receive's size differs from its send's");
        return moved == sizeof bytes + bytes;
    }
};

struct operation {
    ncclComm_t comm;
    cudaStream_t stream;
    std::vector<transfer> transfers;
    std::function<void()> finish;
};

thread_local bool grouping;
thread_local operation group;

/* It outlives its communicator. */
struct kernel_state {
    bool aborted;
    int unfinished;
};

double seconds_now()
{
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
}
} // namespace

struct ncclComm {
    ncclUniqueId id;
    meeting *place;
    int rank, ranks, most_ctas;
    std::shared_ptr<kernel_state> kernels = std::make_shared<kernel_state>();
    operation unlaunched = {};
    int polls_to_launch = 0;
    double launch_time = 0;

    bool busy() const
    {
        return place->arrived < ranks || polls_to_launch > 0;
    }
};

static void add_transfer(ncclComm_t comm, bool sends, const void *data, size_t bytes, int peer)
{
    auto &rings = comm->place->rings;
    group.transfers.push_back({sends ? &rings[comm->rank][peer] : &rings[peer][comm->rank], sends,
                               static_cast<char *>(const_cast<void *>(data)), bytes});
}

static ncclResult_t join_group(ncclComm_t comm, cudaStream_t stream, const void *data, size_t bytes)
{
    if (!grouping || comm->busy()) return ncclInvalidUsage;
    if (!emulation::is_device_memory(data, bytes)) return ncclInvalidArgument;
    if (stream == cudaStreamPerThread)
        emulation::die("NCCL would launch on its own thread's stream");
    group.comm = comm;
    group.stream = stream;
    return ncclSuccess;
}

static void stop_launching(ncclComm_t comm)
{
    nccl_seen.unlaunched--;
    emulation::reserve_stream(comm->unlaunched.stream, false);
}

static void launch(ncclComm_t comm)
{
    auto locked = emulation::lock_device();
    stop_launching(comm);
    comm->kernels->unfinished++;
    emulation::nccl_kernels++;
    emulation::enqueue(comm->unlaunched.stream,
                       [work = comm->unlaunched, kernels = comm->kernels]() mutable {
                           if (kernels->aborted) return true;
                           bool done = true;
                           for (transfer &each : work.transfers) done &= each.advance();
                           if (done && work.finish) work.finish();
                           kernels->unfinished -= done;
                           emulation::nccl_kernels -= done;
                           return done;
                       });
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = nccl_planted_version;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclSystemError ? "unhandled system error" : "invalid use of NCCL";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const char *folder = getenv("TMPDIR");
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%s/ebbkv-nccl-XXXXXX", folder ? folder : "/tmp");
    int file = mkstemp(id->internal);
    if (file < 0) return ncclSystemError;
    close(file);
    unlink(id->internal); /* the first rank makes it again, so an unused id leaves nothing */
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    /* A blocking communicator could not be aborted safely. */
    if (config->blocking || ranks > MOST_RANKS || rank >= ranks) return ncclInvalidArgument;
    int file = open(id.internal, O_RDWR | O_CREAT | O_NOFOLLOW, 0600);
    if (file < 0 || ftruncate(file, sizeof(meeting)) != 0) return ncclSystemError;
    void *mapped = mmap(nullptr, sizeof(meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return ncclSystemError;
    *comm = new ncclComm{id, static_cast<meeting *>(mapped), rank, ranks, config->maxCTAs};
    if (++(*comm)->place->arrived == ranks) unlink(id.internal);
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    if (comm->polls_to_launch > 0 && seconds_now() >= comm->launch_time &&
        --comm->polls_to_launch == 0)
        launch(comm);
    *state = nccl_planted_error ? nccl_planted_error : comm->busy() ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    return comm->busy() ? ncclInvalidUsage : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    auto locked = emulation::lock_device();
    if (comm->polls_to_launch > 0) stop_launching(comm);
    comm->kernels->aborted = true;
    emulation::nccl_kernels -= comm->kernels->unfinished;
    if (comm->place->arrived < comm->ranks) unlink(comm->id.internal);
    munmap(comm->place, sizeof(meeting));
    delete comm;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    nccl_seen.aborts++;
    if (!grouping && emulation::nccl_kernels > comm->kernels->unfinished)
        emulation::die("an abort would wait for another communicator's kernel");
    return ncclCommDestroy(comm);
}

ncclResult_t ncclGroupStart()
{
    grouping = true;
    group = {};
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd()
{
    grouping = false;
    if (!group.comm) return ncclSuccess;
    if (nccl_seen.unlaunched++ > 0) emulation::die("two communicators could launch in any order");
    emulation::reserve_stream(group.stream, true);
    group.comm->unlaunched = group;
    group.comm->launch_time = seconds_now() + nccl_planted_launch_seconds;
    group.comm->polls_to_launch = 3;
    return ncclInProgress;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    if (type != ncclUint8) return ncclInvalidArgument;
    ncclResult_t result = join_group(comm, stream, data, count);
    if (result == ncclSuccess) add_transfer(comm, true, data, count, peer);
    nccl_seen.bytes_sent += count;
    return result;
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    if (type != ncclUint8) return ncclInvalidArgument;
    ncclResult_t result = join_group(comm, stream, data, count);
    if (result == ncclSuccess) add_transfer(comm, false, data, count, peer);
    return result;
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream)
{
    if (type != ncclInt64) return ncclInvalidArgument;
    size_t bytes = count * sizeof(uint64_t);
    ncclGroupStart();
    ncclResult_t result = join_group(comm, stream, in, bytes);
    if (result != ncclSuccess) return result;
    auto parts = std::make_shared<std::vector<uint64_t>>(count * comm->ranks);
    for (int peer = 0; peer < comm->ranks; peer++) {
        add_transfer(comm, true, in, bytes, peer);
        add_transfer(comm, false, parts->data() + count * peer, bytes, peer);
    }
    group.finish = [=] {
        memset(out, 0, bytes);
        for (size_t i = 0; i < parts->size(); i++)
            static_cast<uint64_t *>(out)[i % count] += (*parts)[i];
    };
    nccl_seen.all_reduces++;
    nccl_seen.one_cta_all_reduces += comm->most_ctas == 1;
    return ncclGroupEnd();
}

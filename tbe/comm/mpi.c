/* libebbkv_mpi: the communicator over MPI. It stands alone, on the public header.
 *
 * Each channel has its own duplicate of the caller's MPI_Comm, so that its messages match neither
 * the caller's nor the other channel's. An all-to-all is plain sends and receives: MPI_Ialltoallv
 * takes int offsets, and builds a schedule on every call. */
#include <mpi.h>

#include <ebbkv.h>

#include "kvstore/base/arith.h"
#include "kvstore/base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CHANNELS = EBB_CHANNEL_CHECK + 1, NOT_A_RECEIVE = -1 };

/* Counts are ints, so a larger part goes as several messages. MPI keeps them in order. */
#define MESSAGE_LIMIT GIB

typedef struct transfer {
    MPI_Request request;
    int receive_bytes; /* or NOT_A_RECEIVE */
} transfer;

typedef struct mpi_channel {
    MPI_Comm mpi;
    transfer *transfers; /* [done, count) are under way */
    size_t done, count, capacity;
} mpi_channel;

typedef struct mpi_comm {
    ebb_comm callbacks;
    mpi_channel channels[CHANNELS];
    bool broken; /* the ranks may be out of step, so nothing more is sent */
    char error[MPI_MAX_ERROR_STRING + 128];
} mpi_comm;

static _Thread_local char create_error[sizeof((mpi_comm *)NULL)->error];

const char *ebb_mpi_last_error(void)
{
    return create_error;
}

static PRINTF_LIKE(2) bool fail(mpi_comm *comm, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(comm->error, sizeof comm->error, format, arguments);
    va_end(arguments);
    comm->broken = true;
    return false;
}

static bool succeeded(mpi_comm *comm, int code, const char *function)
{
    if (code == MPI_SUCCESS) return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, text, &length);
    return fail(comm, "%s failed: %s", function, text);
}

#define CALL(comm, function, ...) succeeded(comm, function(__VA_ARGS__), #function)

/* MPI aborts the process at almost any call before MPI_Init or after MPI_Finalize. */
static bool is_usable(mpi_comm *comm)
{
    if (comm->broken) return false;
    int initialized = 0, finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized) return fail(comm, "MPI_Finalize has been called");
    MPI_Initialized(&initialized);
    return initialized || fail(comm, "MPI is not initialized: call MPI_Init first");
}

/* ---- Operations ---- */

static bool begin_operation(mpi_comm *comm, mpi_channel *channel)
{
    if (!is_usable(comm)) return false;
    if (channel->done < channel->count)
        return fail(comm, "an operation is still under way: a communicator serves one store");
    channel->done = channel->count = 0;
    return true;
}

static MPI_Request *add_transfer(mpi_comm *comm, mpi_channel *channel, int receive_bytes)
{
    if (channel->count == channel->capacity) {
        size_t capacity = 2 * (channel->capacity + (size_t)comm->callbacks.world_size);
        transfer *grown = realloc(channel->transfers, capacity * sizeof *grown);
        if (!grown) {
            fail(comm, "out of memory for %zu MPI requests", capacity);
            return NULL;
        }
        channel->transfers = grown;
        channel->capacity = capacity;
    }
    transfer *added = &channel->transfers[channel->count++];
    *added = (transfer){MPI_REQUEST_NULL, receive_bytes};
    return &added->request;
}

/* MPI itself reports a message that is too long, but not one that is too short. */
static bool arrived_whole(mpi_comm *comm, const transfer *finished, const MPI_Status *result)
{
    if (finished->receive_bytes == NOT_A_RECEIVE) return true;
    int bytes = 0;
    if (!CALL(comm, MPI_Get_count, result, MPI_BYTE, &bytes)) return false;
    return bytes == finished->receive_bytes ||
           fail(comm, "rank %d sent %d bytes, but %d were expected", result->MPI_SOURCE, bytes,
                finished->receive_bytes);
}

/* MPI_Test on any one request makes progress on all requests. */
static int poll_channel(void *context, int channel_index)
{
    mpi_comm *comm = context;
    mpi_channel *channel = &comm->channels[channel_index];
    if (!is_usable(comm)) return EBB_COMM_FAILED;
    for (; channel->done < channel->count; channel->done++) {
        transfer *next = &channel->transfers[channel->done];
        int finished = 0;
        MPI_Status result;
        if (!CALL(comm, MPI_Test, &next->request, &finished, &result)) return EBB_COMM_FAILED;
        if (!finished) return EBB_COMM_PENDING;
        if (!arrived_whole(comm, next, &result)) return EBB_COMM_FAILED;
    }
    return EBB_COMM_DONE;
}

static int all_reduce(void *context, int channel_index, int64_t *values, size_t count)
{
    mpi_comm *comm = context;
    mpi_channel *channel = &comm->channels[channel_index];
    if (!begin_operation(comm, channel)) return EBB_COMM_FAILED;
    const size_t limit = MESSAGE_LIMIT / sizeof *values;
    for (size_t at = 0; at < count; at += limit) {
        MPI_Request *request = add_transfer(comm, channel, NOT_A_RECEIVE);
        if (!request ||
            !CALL(comm, MPI_Iallreduce, MPI_IN_PLACE, values + at, (int)MIN(count - at, limit),
                  MPI_INT64_T, MPI_SUM, channel->mpi, request))
            return EBB_COMM_FAILED;
    }
    return poll_channel(comm, channel_index);
}

typedef enum direction { SEND, RECEIVE } direction;

static uint64_t own_offset(const mpi_comm *comm, const uint64_t *bytes)
{
    uint64_t offset = 0;
    for (int rank = 0; rank < comm->callbacks.rank; rank++) offset += bytes[rank];
    return offset;
}

static bool start_message(mpi_comm *comm, mpi_channel *channel, direction way, int peer, char *data,
                          int bytes)
{
    MPI_Request *request = add_transfer(comm, channel, way == RECEIVE ? bytes : NOT_A_RECEIVE);
    if (!request) return false;
    if (way == SEND)
        return CALL(comm, MPI_Isend, data, bytes, MPI_BYTE, peer, 0, channel->mpi, request);
    return CALL(comm, MPI_Irecv, data, bytes, MPI_BYTE, peer, 0, channel->mpi, request);
}

/* Each rank starts with the next rank, so that the ranks do not all turn to rank 0 at once. */
static bool start_parts(mpi_comm *comm, mpi_channel *channel, direction way, char *parts,
                        const uint64_t *bytes)
{
    int rank = comm->callbacks.rank, ranks = comm->callbacks.world_size;
    uint64_t offset = own_offset(comm, bytes) + bytes[rank];
    for (int peer = (rank + 1) % ranks; peer != rank; peer = (peer + 1) % ranks) {
        if (peer == 0) offset = 0;
        for (uint64_t at = 0; at < bytes[peer]; at += MESSAGE_LIMIT) {
            int length = (int)MIN(bytes[peer] - at, MESSAGE_LIMIT);
            if (!start_message(comm, channel, way, peer, parts + offset + at, length)) return false;
        }
        offset += bytes[peer];
    }
    return true;
}

static bool copy_own_part(mpi_comm *comm, const char *send, const uint64_t *send_bytes,
                          char *receive, const uint64_t *receive_bytes)
{
    int rank = comm->callbacks.rank;
    if (send_bytes[rank] != receive_bytes[rank])
        return fail(comm, "rank %d sends itself %zu bytes, but expects %zu", rank,
                    (size_t)send_bytes[rank], (size_t)receive_bytes[rank]);
    if (send_bytes[rank] > 0)
        memcpy(receive + own_offset(comm, receive_bytes), send + own_offset(comm, send_bytes),
               send_bytes[rank]);
    return true;
}

/* Sends go first. Within a host the receiver does the copying, at times inside MPI_Irecv, and the
 * other rank could not start its own copy until that call returned. */
static int all_to_all(void *context, int channel_index, const void *send,
                      const uint64_t *send_bytes, void *receive, const uint64_t *receive_bytes)
{
    mpi_comm *comm = context;
    mpi_channel *channel = &comm->channels[channel_index];
    bool started = begin_operation(comm, channel) &&
                   start_parts(comm, channel, SEND, (char *)send, send_bytes) &&
                   start_parts(comm, channel, RECEIVE, receive, receive_bytes) &&
                   copy_own_part(comm, send, send_bytes, receive, receive_bytes);
    return started ? poll_channel(comm, channel_index) : EBB_COMM_FAILED;
}

/* MPI cannot cancel a collective, so pending operations and their buffers are left to MPI. */
static void abort_operations(void *context)
{
    mpi_comm *comm = context;
    if (!comm->broken) fail(comm, "the communicator was aborted");
}

static const char *last_error(void *context)
{
    return ((mpi_comm *)context)->error;
}

/* ---- Creating and destroying ---- */

static bool duplicate_channels(mpi_comm *comm, MPI_Comm mpi)
{
    int is_inter = 0;
    if (!CALL(comm, MPI_Comm_test_inter, mpi, &is_inter)) return false;
    if (is_inter) return fail(comm, "the MPI_Comm is an intercommunicator: merge it first");
    for (int i = 0; i < CHANNELS; i++)
        if (!CALL(comm, MPI_Comm_dup, mpi, &comm->channels[i].mpi)) return false;
    return CALL(comm, MPI_Comm_rank, mpi, &comm->callbacks.rank) &&
           CALL(comm, MPI_Comm_size, mpi, &comm->callbacks.world_size);
}

/* The caller's error handler, which by default ends the job, is set aside meanwhile. The duplicates
 * inherit MPI_ERRORS_RETURN. */
static bool open_channels(mpi_comm *comm, MPI_Comm mpi)
{
    if (!is_usable(comm)) return false;
    if (mpi == MPI_COMM_NULL) return fail(comm, "the MPI_Comm is MPI_COMM_NULL");
    MPI_Errhandler callers;
    if (!CALL(comm, MPI_Comm_get_errhandler, mpi, &callers)) return false;
    bool opened = CALL(comm, MPI_Comm_set_errhandler, mpi, MPI_ERRORS_RETURN) &&
                  duplicate_channels(comm, mpi);
    MPI_Comm_set_errhandler(mpi, callers);
    MPI_Errhandler_free(&callers);
    return opened;
}

/* MPI_Comm_free is collective. Where the other ranks may never join it, MPI_Finalize cleans up. */
static void close_channels(mpi_comm *comm)
{
    bool in_step = is_usable(comm);
    for (int i = 0; i < CHANNELS; i++) in_step &= comm->channels[i].done == comm->channels[i].count;
    for (int i = 0; i < CHANNELS; i++) {
        if (in_step) MPI_Comm_free(&comm->channels[i].mpi);
        free(comm->channels[i].transfers);
    }
}

static ebb_status refuse(ebb_status code, const char *message)
{
    snprintf(create_error, sizeof create_error, "%s", message);
    return code;
}

ebb_status ebb_mpi_comm_create(MPI_Comm mpi, ebb_comm **comm)
{
    if (!comm) return refuse(EBB_INVALID_ARGUMENT, "`comm` is NULL");
    *comm = NULL;
    mpi_comm opened = {.callbacks = {.size = sizeof(ebb_comm),
                                     .all_reduce = all_reduce,
                                     .all_to_all = all_to_all,
                                     .poll = poll_channel,
                                     .abort = abort_operations,
                                     .error = last_error}};
    if (!open_channels(&opened, mpi)) return refuse(EBB_COMM_ERROR, opened.error);

    /* Allocated last, so that a failure leaves no other rank waiting in MPI_Comm_dup. */
    mpi_comm *created = malloc(sizeof *created);
    if (!created) return refuse(EBB_NO_MEMORY, "out of memory for a communicator");
    *created = opened;
    created->callbacks.context = created;
    *comm = &created->callbacks;
    return EBB_OK;
}

void ebb_mpi_comm_destroy(ebb_comm *comm)
{
    if (!comm) return;
    close_channels(comm->context);
    free(comm->context);
}

#include "kvstore/base/comm.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/clock.h"

#include <inttypes.h>
#include <sched.h>
#include <string.h>

static const double SPIN_SECONDS = 0.005;
static const double ABANDON_SECONDS = 1;
static const double INTERRUPT_INTERVAL = 0.05;

static status give_up(communicator *comm, status code)
{
    failure_capture(&comm->broken, code);
    if (comm->abort) comm->abort(comm->context);
    return failure_raise(&comm->broken);
}

static status note_answer(communicator *comm, int channel, int answer)
{
    comm->pending[channel] = answer == COMM_PENDING;
    if (answer == COMM_DONE || answer == COMM_PENDING) return STATUS_OK;
    const char *cause = comm->error ? comm->error(comm->context) : NULL;
    return give_up(comm,
                   FAIL(STATUS_COMM_ERROR,
                        "rank %u lost contact with the other ranks in %s at step %" PRIu64 ": %s",
                        comm->rank, comm->call, comm->step,
                        cause && *cause ? cause : "the communicator failed"));
}

status comm_start_sum(communicator *comm, int channel, int64_t *values, size_t count)
{
    TRY(failure_raise(&comm->broken));
    if (comm->ranks == 1) return STATUS_OK;
    return note_answer(comm, channel, comm->all_reduce(comm->context, channel, values, count));
}

void comm_progress(communicator *comm)
{
    for (int channel = 0; channel < CHANNELS; channel++)
        if (comm->pending[channel] && !comm_is_broken(comm))
            (void)note_answer(comm, channel, comm->poll(comm->context, channel));
}

/* Breaks the communicator at the timeout, or when the program is interrupted. */
static status check_patience(communicator *comm, double waited)
{
    if (waited > comm->timeout_seconds)
        return give_up(comm, FAIL(STATUS_TIMEOUT,
                                  "rank %u timed out after %g s in %s at step %" PRIu64
                                  ": another rank is dead, stuck, or did not make this call",
                                  comm->rank, comm->timeout_seconds, comm->call, comm->step));
    double now = monotonic_seconds();
    if (MIN(waited, now - comm->interrupt_checked) <= INTERRUPT_INTERVAL) return STATUS_OK;
    comm->interrupt_checked = now;
    if (!comm->interrupted || !comm->interrupted(comm->interrupted_context)) return STATUS_OK;
    return give_up(comm, FAIL(STATUS_INTERRUPTED,
                              "interrupted while waiting for other ranks in %s at step %" PRIu64,
                              comm->call, comm->step));
}

status comm_watch(communicator *comm, double waited)
{
    if (comm->ranks == 1) return STATUS_OK;
    if (comm_is_broken(comm))
        return waited > comm->timeout_seconds ? failure_raise(&comm->broken) : STATUS_OK;
    comm_progress(comm);
    TRY(failure_raise(&comm->broken));
    return check_patience(comm, waited);
}

status comm_wait(communicator *comm, int channel)
{
    double started = monotonic_seconds();
    for (comm_progress(comm); comm->pending[channel] && !comm_is_broken(comm);
         comm_progress(comm)) {
        double waited = monotonic_seconds() - started;
        if (check_patience(comm, waited) != STATUS_OK) break;
        if (waited < SPIN_SECONDS)
            sched_yield();
        else
            sleep_seconds(waited < 1 ? 50e-6 : 1e-3);
    }
    if (comm->ranks > 1) comm->wait_seconds += monotonic_seconds() - started;
    return failure_raise(&comm->broken);
}

status comm_start_exchange(communicator *comm, const void *send, const uint64_t *send_bytes,
                           void *receive, const uint64_t *receive_bytes)
{
    TRY(failure_raise(&comm->broken));
    if (comm->ranks == 1) {
        memcpy(receive, send, send_bytes[0]);
        return STATUS_OK;
    }
    return note_answer(
        comm, CHANNEL_CALLS,
        comm->all_to_all(comm->context, CHANNEL_CALLS, send, send_bytes, receive, receive_bytes));
}

status comm_exchange(communicator *comm, const void *send, const uint64_t *send_bytes,
                     void *receive, const uint64_t *receive_bytes)
{
    TRY(comm_start_exchange(comm, send, send_bytes, receive, receive_bytes));
    return comm_wait(comm, CHANNEL_CALLS);
}

status comm_exchange_device(communicator *comm, const void *send, const uint64_t *send_bytes,
                            void *receive, const uint64_t *receive_bytes, void *stream)
{
    TRY(failure_raise(&comm->broken));
    TRY(note_answer(
        comm, CHANNEL_CALLS,
        comm->all_to_all_device(comm->context, send, send_bytes, receive, receive_bytes, stream)));
    return comm_wait(comm, CHANNEL_CALLS);
}

void comm_abandon(communicator *comm)
{
    /* Ranks that are alive finish a check in a moment, and the communicator then stays usable. */
    double deadline = monotonic_seconds() + ABANDON_SECONDS;
    comm_progress(comm);
    while (comm->pending[CHANNEL_CHECK] && !comm_is_broken(comm) &&
           monotonic_seconds() < deadline) {
        sleep_seconds(1e-3);
        comm_progress(comm);
    }
    if (comm->pending[CHANNEL_CHECK] && !comm_is_broken(comm))
        (void)give_up(comm, FAIL(STATUS_COMM_ERROR, "the store closed during a check"));
}

void comm_free_buffer(const communicator *comm, buffer *array)
{
    /* Abandoned buffers are listed, so that leak checkers know that they are kept on purpose. */
    static struct abandoned {
        void *data;
        struct abandoned *next;
    } * abandoned_list;

    struct abandoned *entry;
    if (!comm_is_broken(comm)) {
        buffer_free(array);
    } else if (ALLOC(entry, 1) == STATUS_OK) {
        entry->data = array->data;
        entry->next = __atomic_exchange_n(&abandoned_list, entry, __ATOMIC_RELAXED);
    }
    *array = (buffer){0};
}

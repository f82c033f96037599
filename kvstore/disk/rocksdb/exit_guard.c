#include "kvstore/disk/rocksdb/exit_guard.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The process that first opened a database of each kind, or 0. Kinds start different threads. */
static _Atomic pid_t openers[2];

static void leave_if_forked(int exit_status, void *opener)
{
    if (getpid() == *(_Atomic pid_t *)opener) return;
    (void)fflush(NULL);
    _exit(exit_status);
}

void exit_guard_install(bool readonly)
{
    _Atomic pid_t *opener = &openers[readonly];
    pid_t none = 0;
    if (atomic_compare_exchange_strong(opener, &none, getpid()) &&
        on_exit(leave_if_forked, (void *)opener) != 0)
        *opener = 0;
}

/* How much memory must stay free. Checks, emergencies and loads all go by this. */
#pragma once

#include "eviction/monitor.h"

typedef struct min_free {
    /* No call may take these, and one that would is refused. */
    int64_t floor;
    int64_t code; /* the program's own pages, which only `memory.limit` leaves out of its count */

    /* Rows make way for these too, if they can. */
    int64_t peak; /* the trainer's, over what it holds now */
    int64_t disk; /* what a spill takes before it frees anything */
} min_free;

/* As of the last reading. `is_loading` says that rows are about to be loaded for training. */
min_free min_free_bytes(const memory_monitor *monitor, bool is_loading);

/* Whether address space is too scarce for the disk tier's threads to have arenas of their own. */
bool lacks_room_for_arenas(const memory_reading *reading);

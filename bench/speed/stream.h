/* Draws a workload's batches. No batch is ever repeated, and memory use is flat. */
#pragma once

#include "bench/base/zipf.h"
#include "bench/speed/workload.h"

typedef struct id_stream {
    const workload *load;
    zipf law;
    uint64_t random;
    uint64_t spread;         /* coprime to the rows; keeps popular ids from being neighbours */
    uint64_t serials;        /* ids that each table has had */
    double new_owed;         /* the fraction of a new id that the next batch makes up for */
    uint32_t *live;          /* with drift, the serial that now holds each row of each table */
    struct id_stream *parts; /* one for each of the user's own tables, or NULL */
} id_stream;

/* Zero `stream` first, and free it even if this fails. */
status stream_init(id_stream *stream, const workload *load);
void stream_free(id_stream *stream);

/* The batches that follow depend on `seed` and the rank, and with drift on those before them. */
void stream_seed(id_stream *stream, uint64_t seed);

/* Fills `ids`, and `rows` with their slots in a dense table, from 1. `rows` may be NULL, and
 * must be with the user's own tables. */
void stream_draw(id_stream *stream, uint64_t *ids, uint32_t *rows);

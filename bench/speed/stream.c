#include "bench/speed/stream.h"

#include "bench/base/ranks.h"

#include <stdlib.h>

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    while (b) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

status stream_init(id_stream *stream, const workload *load)
{
    stream->load = load;
    stream->serials = load->grows ? 0 : load->rows;
    stream->spread = (uint64_t)(0.618 * (double)load->rows);
    while (common_divisor(stream->spread, load->rows) != 1) stream->spread++;
    if (load->new_ids > 0 && !load->grows) {
        TRY(ALLOC(stream->live, load->tables * load->rows));
        for (size_t i = 0; i < load->tables * load->rows; i++) stream->live[i] = i % load->rows;
    }
    return zipf_init(&stream->law, (uint32_t)load->rows, load->zipf);
}

void stream_free(id_stream *stream)
{
    zipf_free(&stream->law);
    free(stream->live);
    stream->live = NULL;
}

void stream_seed(id_stream *stream, uint64_t seed)
{
    stream->random = hash_combine(seed, ranks_self());
}

uint64_t stream_id(const id_stream *stream, uint64_t table, uint64_t serial)
{
    bool is_new = stream->load->grows || serial >= stream->load->rows;
    return workload_id(table, is_new ? serial + ((uint64_t)ranks_self() << 32) : serial);
}

/* The row of an id that the table already has. */
static uint32_t draw_row(id_stream *stream, uint64_t serials)
{
    const workload *load = stream->load;
    uint64_t rows = load->grows ? serials : load->rows;
    if (load->zipf == 0) return (uint32_t)multiply_high(draw_bits(&stream->random), rows);
    uint32_t place;
    do place = zipf_draw(&stream->law, &stream->random);
    while (place >= rows);
    return load->grows ? place : (uint32_t)(place * stream->spread % rows);
}

static void draw_table(id_stream *stream, uint64_t table, size_t new_count, uint64_t *ids,
                       uint32_t *rows)
{
    const workload *load = stream->load;
    uint32_t *live = stream->live ? stream->live + table * load->rows : NULL;
    size_t count = workload_table_ids(load);
    uint64_t serials = stream->serials;
    /* New ids are evenly spaced, and the first id is one of them. */
    size_t progress = new_count ? count - 1 : 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t row;
        if ((progress += new_count) < count) {
            row = draw_row(stream, serials);
        } else if (live) {
            row = (uint32_t)multiply_high(draw_bits(&stream->random), load->rows);
            live[row] = (uint32_t)serials++;
        } else {
            row = (uint32_t)serials++;
        }
        if (progress >= count) progress -= count;
        ids[i] = stream_id(stream, table, live ? live[row] : row);
        if (rows) rows[i] = row + 1;
    }
}

void stream_draw(id_stream *stream, uint64_t *ids, uint32_t *rows)
{
    size_t count = workload_table_ids(stream->load);
    stream->new_owed += stream->load->new_ids * (double)count;
    size_t new_count = (size_t)stream->new_owed;
    stream->new_owed -= (double)new_count;
    if (!stream->serials) new_count = MAX(new_count, 1);
    for (uint64_t table = 0; table < stream->load->tables; table++)
        draw_table(stream, table, new_count, ids + table * count,
                   rows ? rows + table * count : NULL);
    stream->serials += new_count;
}

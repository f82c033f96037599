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

static status init_alike(id_stream *stream, const workload *load)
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

status stream_init(id_stream *stream, const workload *load)
{
    if (!load->parts) return init_alike(stream, load);
    stream->load = load;
    TRY(ALLOC(stream->parts, load->tables));
    for (size_t table = 0; table < load->tables; table++)
        TRY(init_alike(&stream->parts[table], &load->parts[table]));
    return STATUS_OK;
}

static void free_alike(id_stream *stream)
{
    zipf_free(&stream->law);
    free(stream->live);
}

void stream_free(id_stream *stream)
{
    for (size_t table = 0; stream->parts && table < stream->load->tables; table++)
        free_alike(&stream->parts[table]);
    free(stream->parts);
    free_alike(stream);
    *stream = (id_stream){0};
}

void stream_seed(id_stream *stream, uint64_t seed)
{
    stream->random = hash_combine(seed, ranks_self());
    for (size_t table = 0; stream->parts && table < stream->load->tables; table++)
        stream->parts[table].random = hash_combine(stream->random, table);
}

/* Ranks share the ids that are there from the start. New ids are each rank's own, so that each
 * rank's share of the tables grows at the same rate on any number of ranks. */
static void name_ids(const workload *load, uint64_t table, uint64_t *serials)
{
    uint64_t first_new = load->grows || load->ranks_apart ? 0 : load->rows,
             own = (uint64_t)ranks_self() << 32;
    for (size_t i = 0, count = workload_table_ids(load); i < count; i++)
        serials[i] =
            workload_id(load->first_table + table, serials[i] + own * (serials[i] >= first_new));
}

/* Draws among the rows that the table has. Drawing must be fast: it is not timed, so the store's
 * disk threads get that time for free. */
static void draw_rows(id_stream *stream, uint64_t *drawn)
{
    const zipf law = stream->law;
    const bool grows = stream->load->grows, uniform = stream->load->zipf == 0;
    uint64_t rows = grows ? MAX(stream->serials, 1) : stream->load->rows, random = stream->random;
    /* Gives place * spread % rows without a division. */
    uint64_t fraction = (uint64_t)(((__uint128_t)stream->spread << 64) / rows) + 1;
    for (size_t i = 0, count = workload_table_ids(stream->load); i < count; i++) {
        uint64_t place;
        do place = uniform ? multiply_high(draw_bits(&random), rows) : zipf_draw(&law, &random);
        while (place >= rows);
        drawn[i] = grows ? place : multiply_high(place * fraction, rows);
    }
    stream->random = random;
}

static void draw_table(id_stream *stream, uint64_t table, size_t new_count, uint64_t *ids,
                       uint32_t *rows)
{
    const workload *load = stream->load;
    uint32_t *live = stream->live ? stream->live + table * load->rows : NULL;
    size_t count = workload_table_ids(load);
    draw_rows(stream, ids);
    /* New ids are evenly spaced, and the first id is one of them. */
    for (size_t i = 0, made = 0, next_new = new_count ? 0 : count; i < count; i++) {
        uint64_t row = ids[i];
        if (i == next_new) {
            uint64_t serial = stream->serials + made++;
            row = live ? multiply_high(draw_bits(&stream->random), load->rows) : serial;
            if (live) live[row] = (uint32_t)serial;
            next_new = made * count / new_count;
        }
        ids[i] = live ? live[row] : row;
        if (rows) rows[i] = (uint32_t)row + 1;
    }
    name_ids(load, table, ids);
}

static void draw_alike(id_stream *stream, uint64_t *ids, uint32_t *rows)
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

void stream_draw(id_stream *stream, uint64_t *ids, uint32_t *rows)
{
    if (!stream->parts) draw_alike(stream, ids, rows);
    for (size_t table = 0; stream->parts && table < stream->load->tables; table++) {
        draw_alike(&stream->parts[table], ids, NULL);
        ids += workload_table_ids(stream->parts[table].load);
    }
}

#include "bench/filling.h"

#include "bench/base/layer.h"
#include "bench/base/ranks.h"

#include <stdlib.h>

enum { CHUNK_ROWS = 4096 };

text describe_table(uint32_t dim, const char *path)
{
    json_writer layer = layer_begin();
    json_string(&layer, "path", path);
    json_open(&layer, "tables", JSON_ARRAY);
    json_open(&layer, NULL, JSON_OBJECT);
    json_string(&layer, "name", "rows");
    json_count(&layer, "dim", dim);
    return layer_end(&layer);
}

static status write_chunks(ebb_store *store, uint64_t rows, double share, uint64_t seed,
                           const ebb_rows *chunk)
{
    uint64_t ids[CHUNK_ROWS];
    size_t count = 0;
    for (uint64_t id = 0; id < rows; id++) {
        ids[count] = id;
        count += fraction_of_bits(hash_combine(seed, id)) < share &&
                 hash_owner(hash_of_id(id), ranks_count()) == ranks_self();
        if (count < CHUNK_ROWS && id + 1 < rows) continue;
        TRY_EBB(ebb_write(store, "rows", ids, count, chunk));
        count = 0;
    }
    return from_library(ebb_step(store, NULL, NULL));
}

status overwrite_rows(ebb_store *store, uint64_t rows, uint32_t dim, double share, uint64_t seed)
{
    ebb_rows chunk = {.size = sizeof chunk};
    TRY(ALLOC(chunk.values, (size_t)CHUNK_ROWS * dim));
    for (size_t i = 0; i < (size_t)CHUNK_ROWS * dim; i++)
        chunk.values[i] = (float)fraction_of_bits(hash_combine(seed, i));
    status result = write_chunks(store, rows, share, seed, &chunk);
    free(chunk.values);
    return result;
}

status single_ids_init(single_ids *call, size_t count, uint32_t dim)
{
    TRY(ALLOC(call->ids, count));
    TRY(ALLOC(call->offsets, count + 1));
    for (size_t i = 0; i <= count; i++) call->offsets[i] = (int64_t)i;
    call->input = (ebb_input){.size = sizeof call->input,
                              .ids = call->ids,
                              .num_ids = count,
                              .offsets = call->offsets,
                              .num_offsets = count + 1};
    call->output = (ebb_output){.size = sizeof call->output, .pooled_len = count * dim};
    return ALLOC(call->output.pooled, count * dim);
}

void single_ids_free(single_ids *call)
{
    free(call->ids);
    free(call->offsets);
    free(call->output.pooled);
}

void single_ids_draw(single_ids *call, const zipf *law, uint64_t *state)
{
    const zipf_band *last = &law->bands[law->band_count - 1];
    uint64_t rows = (uint64_t)last->first + last->width;
    /* The stride is a prime above any count of rows, so multiplying by it permutes the rows. */
    const uint64_t stride = UINT64_C(4294967311) % rows;
    for (size_t i = 0; i < call->input.num_ids; i++)
        call->ids[i] = zipf_draw(law, state) * stride % rows;
}

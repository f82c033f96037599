#include "bench/train/source.h"

#include "bench/base/ranks.h"

#include <math.h>
#include <string.h>

const flag log_flags[] = {
    {"columns", FLAG_STRING, offsetof(click_options, columns), "NAME,...",
     "the log's, in order: label or rating, time, - to ignore, or a name of ids", 0, 0},
    {"sort", FLAG_SWITCH, offsetof(click_options, sort), "",
     "put the log in order of time, in memory", 0, 0},
    {0}};

/* Each generated field has a fixed number of places, drawn by Zipf's law. A place gets a new id
 * after a lifetime, counted in examples. The places change ids at evenly spread times. */
enum { PLACES = 200000, LIFETIME = 400000, EXAMPLES_PER_SECOND = 100 };

static const log_schema generated_schema = {"generated", true, 4, {"user", "item", "query", "ad"}};

/* An id's hidden liking, from -1 to 1. */
static double taste(uint64_t id, uint64_t which)
{
    return 2 * fraction_of_bits(hash_combine(id, which)) - 1;
}

static void generate(example_source *source, example *made)
{
    double logit = -1;
    for (size_t field = 0; field < generated_schema.field_count; field++) {
        uint64_t place = hash_combine(source->seed * MAX_FIELDS + field,
                                      zipf_draw(&source->popularity, &source->random));
        made->ids[field] = hash_combine(place, (source->given + place % LIFETIME) / LIFETIME);
        logit += 1.5 * taste(made->ids[field], 0);
    }
    logit += 2 * taste(made->ids[0], 1) * taste(made->ids[1], 1);
    made->label = fraction_of_bits(draw_bits(&source->random)) < 1 / (1 + exp(-logit));
    made->time = (double)source->given / EXAMPLES_PER_SECOND;
}

/* Rank 0's result becomes everyone's. Only rank 0 has the message, and only rank 0 prints. */
static status share_result(example_source *source, status result)
{
    ranks_broadcast(&result, sizeof result);
    source->failed = result != STATUS_OK;
    return result;
}

static status open_on_rank_0(example_source *source)
{
    const source_options *options = source->options;
    if (!options->files.count) {
        source->schema = generated_schema;
        return zipf_init(&source->popularity, PLACES, 0.9);
    }
    TRY(clicks_open(&source->clicks, options->files.words, options->files.count, &options->clicks));
    source->schema = source->clicks.reader.layout.schema;
    return options->retrieval ? histories_open(&source->seen, &source->schema) : STATUS_OK;
}

status source_open(example_source *source, const source_options *options, uint64_t seed)
{
    source->options = options;
    source->seed = seed;
    source->random = hash_of_id(seed);
    TRY(share_result(source, ranks_self() == 0 ? open_on_rank_0(source) : STATUS_OK));
    ranks_broadcast(&source->schema, sizeof source->schema);
    if (ranks_self() != 0) source->schema.format_name = "";
    return STATUS_OK;
}

void source_close(example_source *source)
{
    clicks_close(&source->clicks);
    histories_close(&source->seen);
    zipf_free(&source->popularity);
}

static status read_batch(example_source *source, example_batch *batch)
{
    const source_options *options = source->options;
    size_t fields = source->schema.field_count;
    for (batch->count = 0; batch->count < options->batch && source->given < options->samples;) {
        example next;
        bool found = true;
        if (options->files.count)
            TRY(clicks_next(&source->clicks, &next, &found));
        else
            generate(source, &next);
        if (!found) break;
        if (options->retrieval && next.label <= 0) continue;
        if (options->retrieval) TRY(histories_add(&source->seen, &next));
        batch->time = batch->count ? fmax(batch->time, next.time) : next.time;
        batch->labels[batch->count] = next.label != 0;
        memcpy(batch->ids + batch->count++ * fields, next.ids, fields * sizeof *next.ids);
        source->given++;
    }
    if (source->given) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "the log has no %s",
                options->retrieval ? "clicks" : "rows");
}

status source_next(example_source *source, example_batch *batch)
{
    TRY(share_result(source, ranks_self() == 0 ? read_batch(source, batch) : STATUS_OK));
    ranks_broadcast(batch, offsetof(example_batch, labels));
    ranks_broadcast(batch->labels, batch->count);
    ranks_broadcast(batch->ids, batch->count * source->schema.field_count * sizeof *batch->ids);
    return STATUS_OK;
}

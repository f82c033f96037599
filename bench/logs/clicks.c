#include "bench/logs/clicks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { RATINGS_THAT_SET_THE_SCALE = 10000, FIVE_STARS = 5, TEN_STARS = 10 };

/* An example with only the ids that it has. */
typedef struct held_example {
    double time, label;
    size_t place; /* keeps the file's order among equal times */
    uint64_t ids[];
} held_example;

static size_t id_bytes(const click_log *clicks)
{
    return clicks->reader.layout.schema.field_count * sizeof(uint64_t);
}

static size_t held_bytes(const click_log *clicks)
{
    return sizeof(held_example) + id_bytes(clicks);
}

static held_example *held_at(const click_log *clicks, size_t place)
{
    return (held_example *)((char *)clicks->held.data + place * held_bytes(clicks));
}

static int compare_times(const void *left, const void *right)
{
    const held_example *a = left, *b = right;
    if (a->time != b->time) return a->time < b->time ? -1 : 1;
    return (a->place > b->place) - (a->place < b->place);
}

static status next_rating(click_log *clicks, example *read, bool *found)
{
    TRY(log_next(&clicks->reader, read, found));
    if (!*found || !clicks->scale || (read->label >= 0 && read->label <= clicks->scale))
        return STATUS_OK;
    return log_locate(&clicks->reader,
                      FAIL(STATUS_INVALID_ARGUMENT,
                           "the rating %g is not from 0 to %g; if it is right, say with --liked "
                           "which ratings count as a click",
                           read->label, clicks->scale));
}

static void guess_scale(click_log *clicks)
{
    double highest = 0;
    bool are_labels = true;
    for (size_t place = 0; place < clicks->held_count; place++) {
        double label = held_at(clicks, place)->label;
        highest = fmax(highest, label);
        are_labels &= label == 0 || label == 1;
    }
    clicks->scale = are_labels ? 1 : highest <= FIVE_STARS ? FIVE_STARS : TEN_STARS;
    clicks->options.liked = are_labels ? 1 : clicks->scale * 4 / 5;
    if (!clicks->held_count) return;
    if (are_labels)
        log_note(&clicks->reader, "took the ratings as labels, where 1 is a click; see --liked");
    else
        log_note(&clicks->reader, "took a rating of %g or more out of %g as a click; see --liked",
                 clicks->options.liked, clicks->scale);
}

static status read_ahead(click_log *clicks, bool guess)
{
    clicks->scale = guess ? TEN_STARS : 0;
    while (clicks->options.sort || clicks->held_count < RATINGS_THAT_SET_THE_SCALE) {
        example read;
        bool found;
        TRY(next_rating(clicks, &read, &found));
        if (!found) break;
        size_t place = clicks->held_count++;
        TRY(buffer_extend(&clicks->held, clicks->held_count * held_bytes(clicks)));
        *held_at(clicks, place) = (held_example){read.time, read.label, place};
        memcpy(held_at(clicks, place)->ids, read.ids, id_bytes(clicks));
    }
    if (clicks->options.sort && clicks->held_count)
        qsort(clicks->held.data, clicks->held_count, held_bytes(clicks), compare_times);
    if (guess) guess_scale(clicks);
    return STATUS_OK;
}

static status refuse_no_label(const click_log *clicks)
{
    if (clicks->options.columns)
        return FAIL(STATUS_INVALID_ARGUMENT, "--columns must name a `label` or a `rating`");
    status refusal = FAIL(STATUS_INVALID_ARGUMENT,
                          "the header has no rating column and no label; --columns names them");
    return log_locate(&clicks->reader, refusal);
}

status clicks_open(click_log *clicks, const char *const *paths, size_t count,
                   const click_options *options)
{
    clicks->options = *options;
    bool graded = options->ids_only || !isnan(options->liked);
    TRY(log_open(&clicks->reader, paths, count, options->columns, graded, options->notes));
    const log_layout *layout = &clicks->reader.layout;
    bool needs_label = !options->ids_only || !isnan(options->liked);
    if (layout->label_column == NO_COLUMN && needs_label) return refuse_no_label(clicks);
    if (options->sort && !layout->schema.has_times)
        return FAIL(STATUS_INVALID_ARGUMENT, "--sort needs a timestamp column");
    if (!layout_may_be_graded(layout) && !isnan(options->liked))
        return FAIL(STATUS_INVALID_ARGUMENT, "--liked is for ratings, and this is a log of clicks");
    bool guess = layout->has_ratings && isnan(options->liked) && !options->ids_only;
    return guess || options->sort ? read_ahead(clicks, guess) : STATUS_OK;
}

void clicks_close(click_log *clicks)
{
    log_close(&clicks->reader);
    buffer_free(&clicks->held);
}

status clicks_next(click_log *clicks, example *read, bool *found)
{
    *found = clicks->held_given < clicks->held_count;
    if (*found) {
        const held_example *held = held_at(clicks, clicks->held_given++);
        read->time = held->time, read->label = held->label;
        memcpy(read->ids, held->ids, id_bytes(clicks));
    } else {
        TRY(next_rating(clicks, read, found));
    }
    if (!*found) return STATUS_OK;
    if (!isnan(clicks->options.liked)) read->label = read->label >= clicks->options.liked;
    if (read->time < clicks->latest && !clicks->noted_disorder) {
        log_note(&clicks->reader, "the rows are not in order of time; --sort puts them so");
        clicks->noted_disorder = true;
    }
    clicks->latest = read->time;
    return STATUS_OK;
}

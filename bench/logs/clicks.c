#include "bench/logs/clicks.h"

#include <math.h>
#include <stdlib.h>

enum { RATINGS_THAT_SET_THE_SCALE = 10000, FIVE_STARS = 5, TEN_STARS = 10 };

typedef struct rating {
    double time, stars;
    uint64_t user, item;
    size_t place; /* keeps the file's order among equal times */
} rating;

static int compare_ratings(const void *left, const void *right)
{
    const rating *a = left, *b = right;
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

static status read_ahead(click_log *clicks)
{
    double highest = 0;
    bool guess = isnan(clicks->options.liked);
    clicks->scale = guess ? TEN_STARS : 0;
    while (clicks->options.sort || clicks->held_count < RATINGS_THAT_SET_THE_SCALE) {
        example read;
        bool found;
        TRY(next_rating(clicks, &read, &found));
        if (!found) break;
        size_t place = clicks->held_count++;
        TRY(buffer_extend(&clicks->held, clicks->held_count * sizeof(rating)));
        ((rating *)clicks->held.data)[place] =
            (rating){read.time, read.label, read.ids[0], read.ids[1], place};
        highest = fmax(highest, read.label);
    }
    if (clicks->options.sort && clicks->held_count)
        qsort(clicks->held.data, clicks->held_count, sizeof(rating), compare_ratings);
    if (guess && highest <= FIVE_STARS) clicks->scale = FIVE_STARS;
    if (guess) clicks->options.liked = clicks->scale * 4 / 5;
    return STATUS_OK;
}

status clicks_open(click_log *clicks, const char *const *paths, size_t count,
                   const click_options *options)
{
    clicks->options = *options;
    TRY(log_open(&clicks->reader, paths, count, options->notes));
    const log_layout *layout = &clicks->reader.layout;
    if (options->sort && (layout->format != LOG_MOVIELENS || !layout->schema.has_times))
        return FAIL(STATUS_INVALID_ARGUMENT, "--sort needs ratings with a timestamp column");
    if (layout->format == LOG_MOVIELENS) return read_ahead(clicks);
    if (isnan(options->liked)) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "--liked is for ratings, and this is a log of clicks");
}

void clicks_close(click_log *clicks)
{
    log_close(&clicks->reader);
    buffer_free(&clicks->held);
}

status clicks_next(click_log *clicks, example *read, bool *found)
{
    if (clicks->reader.layout.format != LOG_MOVIELENS)
        return log_next(&clicks->reader, read, found);
    *found = clicks->held_given < clicks->held_count;
    if (*found) {
        const rating *held = (rating *)clicks->held.data + clicks->held_given++;
        read->time = held->time, read->label = held->stars;
        read->ids[0] = held->user, read->ids[1] = held->item;
    } else {
        TRY(next_rating(clicks, read, found));
    }
    if (!*found) return STATUS_OK;
    read->label = read->label >= clicks->options.liked;
    if (read->time < clicks->latest && !clicks->noted_disorder && clicks->options.notes) {
        (void)fputs("ebbkv-bench: the ratings are not in order of time; --sort puts them so\n",
                    clicks->options.notes);
        clicks->noted_disorder = true;
    }
    clicks->latest = read->time;
    return STATUS_OK;
}

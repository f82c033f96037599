/* Picks by timing how a loop over scattered rows prefetches. The best way differs between CPUs of
 * one instruction set, and changes no result.
 *
 * Now and then a long list is a trial: each scheme works through one part of it, and scores its
 * share of the time. Parts of one list are alike, and the schemes take turns in going first. */
#pragma once

#include "kvstore/base/arith.h"
#include "kvstore/base/clock.h"

#include <stdbool.h>
#include <stddef.h>

/* Any sum of these bits. */
typedef unsigned prefetch_scheme;
enum {
    PREFETCH_TO_L1 = 1,  /* and not to the second level only */
    PREFETCH_SPREAD = 2, /* beside the work, and not all in bursts */
    PREFETCH_SCHEMES = 4
};

enum {
    LEAST_TRIAL_ROWS = 1024,
    TRIALS_PER_CHOICE = 4 * PREFETCH_SCHEMES,
    LISTS_PER_TRIAL = 17, /* a prime, so that tables take turns. The first choice waits for none */
    WHOLE_SCORE = 1 << 16
};

/* One for each loop, for the whole process. Threads share it with no lock, since a lost score
 * does no harm. Set `best` to a first guess, and zero the rest. */
typedef struct prefetch_tuner {
    prefetch_scheme best;
    uint32_t lists, trials;
    uint32_t scores[PREFETCH_SCHEMES];
} prefetch_tuner;

static inline prefetch_scheme tuner_best(const prefetch_tuner *tuner)
{
    return __atomic_load_n(&tuner->best, __ATOMIC_RELAXED);
}

/* `seconds` go by scheme. A trial in which the thread lost its CPU does not count. */
static inline void tuner_score(prefetch_tuner *tuner, const double *seconds)
{
    double total = 0;
    for (prefetch_scheme s = 0; s < PREFETCH_SCHEMES; s++) total += seconds[s];
    for (prefetch_scheme s = 0; s < PREFETCH_SCHEMES; s++)
        if (!(seconds[s] < 0.75 * total)) return;
    for (prefetch_scheme s = 0; s < PREFETCH_SCHEMES; s++)
        __atomic_fetch_add(&tuner->scores[s], (uint32_t)(seconds[s] / total * WHOLE_SCORE),
                           __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&tuner->trials, 1, __ATOMIC_RELAXED) % TRIALS_PER_CHOICE) return;

    /* Older trials count for half, so the choice follows tables as they outgrow the caches. */
    prefetch_scheme best = 0;
    for (uint32_t s = 0, least = UINT32_MAX; s < PREFETCH_SCHEMES; s++) {
        uint32_t score = __atomic_load_n(&tuner->scores[s], __ATOMIC_RELAXED);
        __atomic_store_n(&tuner->scores[s], score / 2, __ATOMIC_RELAXED);
        if (score < least) best = s;
        least = MIN(least, score);
    }
    __atomic_store_n(&tuner->best, best, __ATOMIC_RELAXED);
}

typedef void tuned_loop(void *context, size_t first, size_t count, prefetch_scheme scheme);

/* Runs `loop` over `count` items, which reach `rows` rows. It gets no empty part. */
static inline void tuner_run(prefetch_tuner *tuner, size_t count, size_t rows, tuned_loop *loop,
                             void *context)
{
    bool is_trial = rows >= LEAST_TRIAL_ROWS && count >= PREFETCH_SCHEMES;
    if (is_trial) {
        uint32_t list = __atomic_fetch_add(&tuner->lists, 1, __ATOMIC_RELAXED);
        is_trial = list < TRIALS_PER_CHOICE || list % LISTS_PER_TRIAL == 0;
    }
    if (!is_trial) {
        if (count) loop(context, 0, count, tuner_best(tuner));
        return;
    }
    uint32_t turn = __atomic_load_n(&tuner->trials, __ATOMIC_RELAXED);
    double seconds[PREFETCH_SCHEMES];
    for (uint32_t part = 0; part < PREFETCH_SCHEMES; part++) {
        size_t first = count * part / PREFETCH_SCHEMES, end = count * (part + 1) / PREFETCH_SCHEMES;
        prefetch_scheme scheme = (turn + part) % PREFETCH_SCHEMES;
        double start = monotonic_seconds();
        loop(context, first, end - first, scheme);
        seconds[scheme] = monotonic_seconds() - start;
    }
    tuner_score(tuner, seconds);
}

#include "tbe/store/clock.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"

#include <stdlib.h>

/* As seconds since 1970 this is the year 5138, and as milliseconds 1973. */
static const double LOOKS_LIKE_MILLISECONDS = 1e11;

status clock_init(clock_guard *self, const table_catalog *catalog, training_progress *progress,
                  uint32_t rank)
{
    *self = (clock_guard){.catalog = catalog, .progress = progress, .rank = rank};
    return ALLOC(self->tables, catalog->config.table_count);
}

static void forget_uses(clock_guard *self)
{
    for (uint32_t t = 0; t < self->catalog->config.table_count; t++) {
        buffer_free(&self->tables[t].uses);
        self->tables[t].count = 0;
    }
}

void clock_free(clock_guard *self)
{
    if (self->tables) forget_uses(self);
    free(self->tables);
}

void clock_start(clock_guard *self)
{
    clock_release(self, false);
    self->resumes = self->progress->clock_started;
    self->opened_at = wall_seconds();
}

double clock_time_of_step(clock_guard *self, const double *given)
{
    training_progress *progress = self->progress;
    /* The origin moves over the time between jobs, so the rows' ages stay as they were saved. */
    if (!given && self->resumes) progress->clock_origin = self->opened_at - progress->now.second;
    self->resumes = false;
    return given ? *given : wall_seconds();
}

status clock_check_unit(const settings *config, const char *what, double seconds)
{
    for (uint32_t t = 0; seconds >= LOOKS_LIKE_MILLISECONDS && t < config->table_count; t++)
        if (config->tables[t].policy.decay.unit == UNIT_SECONDS)
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "%s is %.0f, which looks like milliseconds since 1970. Give it in seconds: "
                        "table %s has a `ttl` or `half_life` in time, and would forget its rows a "
                        "thousand times too soon",
                        what, seconds, config->tables[t].name);
    return STATUS_OK;
}

status clock_check(const clock_guard *self, double seconds)
{
    const training_progress *progress = self->progress;
    double origin = progress->clock_started ? progress->clock_origin : seconds;
    if (isfinite(seconds)) TRY(clock_check_unit(&self->catalog->config, "now", seconds));
    if (!isfinite(seconds) || seconds - origin >= UINT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "now is %g, but must be in seconds, and within 136 years of the first step's",
                    seconds);
    if (progress->now.step == UINT32_MAX - 1)
        return FAIL(STATUS_BAD_STATE, "a store takes at most %u steps", UINT32_MAX - 2);
    return STATUS_OK;
}

/* The clock's own tick is never a jump. */
static double longest_believed(const clock_guard *self)
{
    double shortest = INFINITY;
    for (uint32_t t = 0; t < self->catalog->config.table_count; t++) {
        const table_policy *policy = &self->catalog->policies[t];
        if (policy->decay.unit != UNIT_SECONDS) continue;
        if (policy->expire.ttl > 0) shortest = fmin(shortest, policy->expire.ttl);
        if (policy->decay.half_life > 0) shortest = fmin(shortest, policy->decay.half_life);
    }
    return fmax(shortest, 1);
}

bool clock_confirms(const clock_guard *self, double seconds)
{
    const training_progress *progress = self->progress;
    if (!progress->guard) return false;
    double longest = longest_believed(self), clock = progress->now.second;
    double given = floor(seconds - progress->clock_origin), pending = self->pending.second;
    /* A check may have brought the time from a rank that has confirmed it. */
    return pending - clock <= longest || (given - clock > longest && pending - given <= longest);
}

void clock_release(clock_guard *self, bool believing)
{
    training_progress *progress = self->progress;
    if (!progress->guard) return;
    if (believing) progress->now.second = MAX(progress->now.second, self->pending.second);
    progress->guard = NULL;
    forget_uses(self);
}

static void ignore_pending_time(clock_guard *self, double seconds)
{
    double origin = self->progress->clock_origin;
    if (log_is_due(&self->warnings))
        log_line(LOG_WARNING,
                 "rank %u, step %u: `now` was %.0f, a jump of %u s from %.0f, but is %.0f at the "
                 "next step, so the jump is ignored",
                 self->rank, self->pending.step - 1, origin + self->pending.second,
                 self->pending.second - self->second_before, origin + self->second_before, seconds);
    clock_release(self, false);
}

/* A first time that lay far ahead would stop the clock until the others had caught up with it. */
static void check_origin(clock_guard *self, double seconds, double longest)
{
    training_progress *progress = self->progress;
    bool is_far_behind = !progress->now.second && progress->clock_origin - seconds > longest;
    bool is_confirmed = is_far_behind && self->doubts_origin;
    self->doubts_origin = is_far_behind && !is_confirmed;
    if (!is_confirmed) return;
    log_line(LOG_WARNING,
             "rank %u, step %u: the first `now` was %.0f, but two steps have since been near %.0f, "
             "so the first is ignored",
             self->rank, progress->now.step, progress->clock_origin, seconds);
    progress->clock_origin = seconds;
}

void clock_end_step(clock_guard *self, double seconds)
{
    training_progress *progress = self->progress;
    double longest = longest_believed(self);
    if (progress->guard) ignore_pending_time(self, seconds);
    if (!progress->clock_started) progress->clock_origin = seconds;
    progress->clock_started = true;
    check_origin(self, seconds, longest);
    progress->now.step++;
    double given = floor(seconds - progress->clock_origin);
    if (given - progress->now.second > longest) {
        self->pending = (moment){progress->now.step, (uint32_t)given};
        self->second_before = progress->now.second;
        progress->guard = self;
    } else if (given > progress->now.second) {
        progress->now.second = (uint32_t)given;
    }
}

void clock_list_uses(clock_guard *self, uint32_t table, const uint64_t *hashes, size_t count,
                     const row_uses *uses)
{
    late_table *late = &self->tables[table];
    if (uses->no_touch ||
        buffer_extend(&late->uses, (late->count + count) * sizeof(late_use)) != STATUS_OK)
        return;
    for (size_t i = 0; i < count; i++)
        ((late_use *)late->uses.data)[late->count++] =
            (late_use){hashes[i], uses->counts ? (float)uses->counts[i] : NAN,
                       uses->scores ? uses->scores[i] : 0};
}

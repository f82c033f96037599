#include "eviction/peak.h"

#include "kvstore/base/arith.h"

/* A peak is remembered for one or two periods. One that returns after that lengthens them. */
enum { FIRST_PERIOD_STEPS = 1000 };

/* An allocator that starts to keep what the trainer frees does so within this many steps. */
enum { STEPS_TO_KEEP = 2 };

status peak_init(peak_watch *self, const meminfo *source)
{
    *self = (peak_watch){.source = source, .period_steps = FIRST_PERIOD_STEPS};
    return sampler_create(source, &self->sampler);
}

void peak_free(peak_watch *self)
{
    sampler_destroy(self->sampler);
}

int64_t peak_known(const peak_watch *self)
{
    return MAX(self->periods[0].excess, self->periods[1].excess);
}

static void note_peak(peak_watch *self, int64_t excess, int64_t level)
{
    bool has_returned = excess > 2 * peak_known(self) && self->forgotten.excess &&
                        2 * excess > self->forgotten.excess;
    if (has_returned) {
        uint64_t absence = self->steps - self->forgotten.step;
        self->period_steps = MAX(self->period_steps, absence + absence / 4);
        self->forgotten = (peak_record){0};
    }
    peak_record *period = &self->periods[0];
    if (2 * excess > peak_known(self)) self->step_of_peak = self->steps;
    if (2 * excess > period->excess) period->step = self->steps;
    period->excess = MAX(period->excess, excess);
    period->level = MAX(period->level, level);
}

/* Ends the span under watch, and starts the next. */
static void observe(peak_watch *self, int64_t store_bytes)
{
    int64_t high_water = meminfo_high_water(self->source);
    int64_t resident = meminfo_resident(self->source);
    int64_t peak = sampler_take(self->sampler, self->sampling);
    if (high_water > self->high_water) peak = high_water;
    int64_t excess = peak - MAX(self->resident, resident);
    if (self->watching && excess > 0) note_peak(self, excess, peak - store_bytes);
    if (self->watching && self->steps - self->step_of_peak <= STEPS_TO_KEEP)
        self->outside_after_peak = resident - store_bytes;
    self->resident = resident;
    self->high_water = high_water;
}

void peak_pause(peak_watch *self, int64_t store_bytes)
{
    if (self->watching) observe(self, store_bytes);
    self->watching = false;
}

void peak_resume(peak_watch *self)
{
    if (self->watching) return;
    /* The first step has nothing else to go by. */
    self->sampling |= !self->has_watched;
    observe(self, 0);
    self->watching = true;
}

static void start_period(peak_watch *self)
{
    const peak_record *oldest = &self->periods[1];
    if (oldest->excess > 2 * self->periods[0].excess && 2 * oldest->excess > self->forgotten.excess)
        self->forgotten = *oldest;
    self->periods[1] = self->periods[0];
    self->periods[0] = (peak_record){0};
    self->period_start = self->steps;
}

void peak_end_step(peak_watch *self, int64_t store_bytes, const memory_reading *last, int64_t spare,
                   int64_t near)
{
    bool may_hide_harm = self->high_water > last->resident + spare;
    bool needs_renewal = peak_known(self) > reading_total(last) / 100 &&
                         reading_free(last) - peak_known(self) < near;
    self->sampling = may_hide_harm || needs_renewal;
    if (!self->watching) return;
    observe(self, store_bytes);
    self->has_watched = true;
    if (++self->steps - self->period_start >= self->period_steps) start_period(self);
}

int64_t peak_ahead(const peak_watch *self, int64_t outside)
{
    /* Where the allocator keeps most of a peak, that is here already. Any later rise is another's,
     * and the next peak will come on top of it. */
    int64_t excess = peak_known(self), level = MAX(self->periods[0].level, self->periods[1].level);
    int64_t rest = level - MIN(outside, self->outside_after_peak);
    return rest < excess / 2 ? MAX(rest, 0) : excess;
}

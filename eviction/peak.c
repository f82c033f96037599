#include "eviction/peak.h"

#include "kvstore/base/budget.h"

status peak_init(peak_watch *self, const meminfo *source)
{
    *self = (peak_watch){.source = source};
    return sampler_create(source, &self->sampler);
}

void peak_free(peak_watch *self)
{
    sampler_destroy(self->sampler);
}

static peak_record remembered(const peak_watch *self)
{
    return (peak_record){MAX(self->periods[0].excess, self->periods[1].excess),
                         MAX(self->periods[0].level, self->periods[1].level)};
}

/* Ends the span under watch, and starts the next. */
static void observe(peak_watch *self, process_memory now, int64_t store_bytes)
{
    int64_t sampled = sampler_take(self->sampler, self->sampling);
    int64_t ends = MAX(self->start.resident, now.resident + self->freed);
    int64_t peak = now.high_water - MAX(self->start.file_pages, now.file_pages);
    if (now.high_water <= self->start.high_water)
        peak = MIN(peak, sampled + (sampled - ends) / SAMPLED_PEAK_DIVISOR);
    peak = MAX(peak, sampled);
    int64_t excess = peak - ends;
    self->freed = 0;
    self->start = now;
    if (!self->watching) return;
    if (2 * excess > remembered(self).excess) self->step_of_peak = self->steps;
    peak_record *period = &self->periods[0];
    if (excess > 0)
        *period =
            (peak_record){MAX(period->excess, excess), MAX(period->level, peak - store_bytes)};
    if (self->steps - self->step_of_peak <= PEAK_KEPT_STEPS)
        self->outside_after_peak = now.resident - store_bytes;
}

void peak_pause(peak_watch *self, int64_t store_bytes)
{
    if (self->watching) observe(self, meminfo_process(self->source), store_bytes);
    self->watching = false;
}

void peak_resume(peak_watch *self)
{
    if (self->watching) return;
    /* The first step has nothing else to go by. */
    self->sampling |= !self->steps;
    observe(self, meminfo_process(self->source), 0);
    self->watching = true;
}

void peak_end_step(peak_watch *self, int64_t store_bytes, const memory_reading *now,
                   levels free_mem)
{
    const process_memory *process = &now->process;
    int64_t free_bytes = reading_free(now) - now->code, excess = remembered(self).excess;
    int64_t hidden = process->high_water - process->file_pages - process->resident;
    bool may_hide_harm = free_bytes - hidden < free_mem.threshold / 2;
    bool sets_rounds =
        excess > reading_total(now) / FLOOR_DIVISOR && free_bytes - excess < 2 * free_mem.target;
    self->sampling = may_hide_harm || sets_rounds;
    if (!self->watching) return;
    observe(self, *process, store_bytes);
    self->is_known = true;
    if (++self->steps % PEAK_PERIOD_STEPS) return;
    self->periods[1] = self->periods[0];
    self->periods[0] = (peak_record){0};
}

int64_t peak_ahead(const peak_watch *self, int64_t outside)
{
    /* Where the allocator keeps most of a peak, that is here already. Any later rise is another's,
     * and the next peak will come on top of it. */
    peak_record highest = remembered(self);
    int64_t rest = highest.level - MIN(outside, self->outside_after_peak);
    return rest < highest.excess / 2 ? MAX(rest, 0) : highest.excess;
}

uint64_t peak_to_save(const peak_watch *self)
{
    int64_t level = remembered(self).level;
    return self->is_known ? (uint64_t)MAX(MAX(level, self->outside_after_peak), 1) : 0;
}

void peak_restore(peak_watch *self, int64_t level, int64_t outside)
{
    if (self->is_known) return;
    self->is_known = true;
    self->periods[1] = (peak_record){MAX(level - outside, 0), level};
    self->outside_after_peak = outside;
}

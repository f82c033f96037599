#include "eviction/schedule.h"

#include <math.h>

/* A step may do this much of an even share of the work. What is freed may fall behind an even pace
 * by a twentieth of the round, which is well within the margin by which a round outpaces growth. */
static const double MOST_WORK = 1.25, LEAST_FREED = 0.95;

static double fair_length(const sweep_period *period, const sweep_period *total)
{
    return fmax(period->bytes / total->bytes, period->work / total->work / MOST_WORK / LEAST_FREED);
}

bool schedule_tables(sweep_period *periods, uint32_t count)
{
    sweep_period total = {0};
    for (uint32_t t = 0; t < count; t++) {
        total.bytes += periods[t].bytes;
        total.work += periods[t].work;
    }
    if (total.bytes == 0) return false;
    for (uint32_t t = 0; t < count; t++) total.length += fair_length(&periods[t], &total);
    if (total.length > 1 / LEAST_FREED) return false;

    for (uint32_t t = 0; t < count; t++) {
        periods[t].start = t ? periods[t - 1].start + periods[t - 1].length : 0;
        periods[t].length = fair_length(&periods[t], &total) / total.length;
    }
    return true;
}

uint64_t period_position(const sweep_period *period, double progress)
{
    if (progress <= period->start) return 0;
    double share = (progress - period->start) / period->length;
    return share < 1 ? (uint64_t)(share * 0x1p64) : UINT64_MAX;
}

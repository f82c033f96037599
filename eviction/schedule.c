#include "eviction/schedule.h"

#include <math.h>

/* A step may do this much of an even share of the work. What is freed may fall behind an even pace
 * by a twentieth of the round, which is well within the margin by which a round outpaces growth. */
static const double MOST_WORK = 1.25, LEAST_FREED = 0.95;

static double fair_length(const table_turn *turn, const table_turn *total)
{
    return fmax(turn->bytes / total->bytes, turn->work / total->work / MOST_WORK / LEAST_FREED);
}

bool turns_divide(table_turn *turns, uint32_t count)
{
    table_turn total = {0};
    for (uint32_t t = 0; t < count; t++) {
        total.bytes += turns[t].bytes;
        total.work += turns[t].work;
    }
    if (total.bytes == 0) return false;
    for (uint32_t t = 0; t < count; t++) total.length += fair_length(&turns[t], &total);
    if (total.length > 1 / LEAST_FREED) return false;

    for (uint32_t t = 0; t < count; t++) {
        turns[t].start = t ? turns[t - 1].start + turns[t - 1].length : 0;
        turns[t].length = fair_length(&turns[t], &total) / total.length;
    }
    return true;
}

uint64_t turn_position(const table_turn *turn, double progress)
{
    if (progress <= turn->start) return 0;
    double share = (progress - turn->start) / turn->length;
    return share < 1 ? (uint64_t)(share * 0x1p64) : UINT64_MAX;
}

#include "eviction/min_free.h"

static int64_t room_for_threads(const memory_reading *reading)
{
    return MIN(THREADS_ADDRESS_SPACE, reading_total(reading) / THREADS_DIVISOR);
}

bool lacks_room_for_arenas(const memory_reading *reading)
{
    return reading->mappings_count && room_for_threads(reading) < THREADS_ADDRESS_SPACE;
}

static int64_t room_for_disk(const memory_monitor *monitor)
{
    const memory_reading *reading = &monitor->reading;
    int64_t total = reading_total(reading);
    int64_t most = total / DISK_START_DIVISOR;
    if (!shard_uses_disk(monitor->shard))
        return reading->mappings_count ? room_for_threads(reading) : MIN(DISK_START_BYTES, most);
    if (reading->mappings_count) return MIN(NEW_FILES_ADDRESS_SPACE, most);
    int64_t taken = (int64_t)shard_disk_usage(monitor->shard).in_flight_bytes;
    return MAX(MIN(SPILL_BYTES, total / SPILL_DIVISOR) - taken, 0);
}

min_free min_free_bytes(const memory_monitor *monitor, bool is_loading)
{
    const memory_reading *reading = &monitor->reading;
    const peak_watch *peak = &monitor->peak;
    int64_t total = reading_total(reading), outside = monitor_outside_bytes(monitor);
    int64_t below = free_mem_levels(monitor->policy, total).threshold;
    /* A load may fill memory before the trainer has shown what it needs. */
    bool is_unseen = !peak->is_known && (is_loading || (peak->watching && monitor->loaded));
    bool spills = !shard_is_cache(monitor->shard) && monitor_holdings(monitor).evictable;
    /* A limit that has no room for the code was not meant to hold it. */
    bool holds_code = reading->limit - outside - reading->code > below;
    return (min_free){.floor = MIN(total / FLOOR_DIVISOR, below / 2),
                      .peak = is_unseen ? reading_share(reading) / UNSEEN_PEAK_DIVISOR
                                        : peak_ahead(peak, outside),
                      .disk = spills ? room_for_disk(monitor) : 0,
                      .code = holds_code ? reading->code : 0};
}

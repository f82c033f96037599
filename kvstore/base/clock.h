#pragma once

#include <time.h>

static inline double seconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static inline double monotonic_seconds(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

/* Since 1970. It is never negative, since a manifest with such a time would be refused. */
static inline double wall_seconds(void)
{
    double seconds = seconds_on(CLOCK_REALTIME);
    return seconds > 0 ? seconds : 0;
}

static inline struct timespec timespec_of(double seconds)
{
    time_t whole = (time_t)seconds;
    return (struct timespec){whole, (long)((seconds - (double)whole) * 1e9)};
}

static inline void sleep_seconds(double seconds)
{
    struct timespec span = timespec_of(seconds);
    nanosleep(&span, NULL);
}

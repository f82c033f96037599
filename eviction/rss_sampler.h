/* A thread that notes the highest resident set, for the times when VmHWM cannot tell it. */
#pragma once

#include "eviction/meminfo.h"

typedef struct rss_sampler rss_sampler;

status sampler_create(const meminfo *source, rss_sampler **created);
void sampler_destroy(rss_sampler *self);

/* Gives the highest sample since the last call, or 0, and says whether to sample until the next.
 * The thread starts on first need. */
int64_t sampler_take(rss_sampler *self, bool go_on);

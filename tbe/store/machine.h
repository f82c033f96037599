/* What this rank shares with others: a host, CPUs and cgroups. */
#pragma once

#include "eviction/meminfo.h"
#include "tbe/comm/collective.h"

/* Collective. Opens this machine's readings, which the caller closes even after a failure. */
status machine_survey(collective *group, meminfo **source);

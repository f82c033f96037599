#include "tbe/store/machine.h"

#include <stdlib.h>

status machine_survey(collective *group, meminfo **source)
{
    size_t count = (size_t)group->comm->ranks * MEMINFO_NAMES;
    int64_t *names = NULL;
    status result = meminfo_open("", source);
    if (result == STATUS_OK) result = ALLOC(names, count);
    if (result == STATUS_OK)
        meminfo_names(*source, names + (size_t)group->comm->rank * MEMINFO_NAMES);
    result = collective_sum(group, result, names, count);
    if (result == STATUS_OK) meminfo_count_ranks(*source, names, count);
    free(names);
    return result;
}

#include "kvstore/row/record.h"

#include "kvstore/row/half.h"

_Static_assert(sizeof(row_record) == 24 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "records are stored as they lie in memory");

bool record_is_valid(const row_shape *shape, const void *bytes, size_t size)
{
    row_record header;
    if (size < sizeof header) return false;
    memcpy(&header, bytes, sizeof header);
    return !(header.flags & ~(uint32_t)(RECORD_HAS_VECTOR | RECORD_RESIDENT)) &&
           size == record_size(shape, header.flags & RECORD_HAS_VECTOR);
}

static bool norm_is_below(const row_shape *shape, const void *weights, double limit)
{
    double remaining = limit * limit;
    for (size_t i = 0; weights && i < shape->dim && remaining > 0; i++) {
        double weight = weight_at(weights, shape->type, i);
        remaining -= weight * weight;
    }
    return remaining > 0;
}

bool rule_expires(const expiry_rule *rule, const row_shape *shape, const row_usage *usage,
                  const void *weights)
{
    const expiry *limits = &rule->limits;
    if (!expiry_is_set(limits)) return false;
    if (limits->ttl > 0 && usage_age(usage, rule->decay.unit, rule->at) <= limits->ttl)
        return false;
    if (limits->min_count > 0 &&
        usage->count * usage_decay(usage, &rule->decay, rule->at) >= limits->min_count)
        return false;
    return limits->min_l2 == 0 || norm_is_below(shape, weights, limits->min_l2);
}

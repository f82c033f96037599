#include "kvstore/row/record.h"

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

#include "kvstore/base/codec.h"

#include "kvstore/base/arith.h"

#include <math.h>
#include <string.h>

void code_expect(codec *io, bool holds)
{
    if (!holds && !io->out && io->result == STATUS_OK) io->result = STATUS_CORRUPT;
}

void code_bytes(codec *io, void *value, size_t size)
{
    if (io->out) {
        text_append_bytes(io->out, value, size);
        return;
    }
    code_expect(io, size <= io->left);
    if (io->result != STATUS_OK) return;
    memcpy(value, io->in, size);
    io->in += size;
    io->left -= size;
}

bool code_array(codec *io, void *pointer_address, size_t count, size_t item_size)
{
    code_expect(io, count <= io->left / 4);
    if (!io->out && io->result == STATUS_OK)
        io->result = alloc_zeroed(pointer_address, count, item_size);
    return io->result == STATUS_OK;
}

void code_string(codec *io, char **string)
{
    uint32_t length = io->out ? (uint32_t)strlen(*string) : 0;
    CODE(io, length);
    code_expect(io, length <= io->left);
    if (!io->out && io->result == STATUS_OK) io->result = ALLOC(*string, (size_t)length + 1);
    if (io->result != STATUS_OK) return;
    code_bytes(io, *string, length);
    code_expect(io, strlen(*string) == length);
}

uint32_t code_choice(codec *io, uint32_t value, uint32_t highest)
{
    CODE(io, value);
    code_expect(io, value <= highest);
    return MIN(value, highest);
}

void code_amount(codec *io, double *value)
{
    CODE(io, *value);
    code_expect(io, *value >= 0 && isfinite(*value));
}

#include "tests/support/mpi/world.h"

#include "tests/eviction/overfill.h"
#include "tests/support/process.h"

static void a_limit_holds_from_the_first_step(void **state)
{
    (void)state;
    overfill(world, 64 * MIB, long_tests() ? 10 : 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {ON_ALL_RANKS(a_limit_holds_from_the_first_step)};
    return SANITIZED ? SKIPPED : run_in_world(tests);
}

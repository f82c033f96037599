/* Lets a forked child call exit().
 *
 * RocksDB's static destructors wait for its background threads, and a forked child has none, so it
 * would hang. An exit handler that is registered later runs sooner: in a child, ours ends the
 * process before RocksDB's turn comes, and so also skips the handlers registered before it. */
#pragma once

#include <stdbool.h>

/* Call after each open of a database, which may have constructed RocksDB's statics. */
void exit_guard_install(bool readonly);

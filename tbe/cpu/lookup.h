/* A lookup of this rank's own rows. It works in pieces, so its memory does not depend on the call.
 */
#pragma once

#include "tbe/cpu/forward.h"

status lookup_locally(const forward_job *job);

/* AUC and log loss over the second half of a stream whose length is not known. The predictions wait
 * in a temporary file, so that memory use does not grow with the stream. */
#pragma once

#include "bench/base/report.h"

#include <stdio.h>

typedef struct quality {
    FILE *spool;
    FILE *listing; /* --predictions, or NULL */
    uint64_t count;
    uint64_t digest;    /* of every logit's bits, in order */
    double recent_loss; /* a moving average, for the progress line */
} quality;

/* Zero `tally` first, and close it even if this fails. `listing_path` may be NULL. */
status quality_open(quality *tally, const char *listing_path);
void quality_close(quality *tally);

status quality_add(quality *tally, const float *logits, const uint8_t *labels, size_t count);

/* Adds auc, log_loss and the digest. */
status quality_report(quality *tally, report *results);

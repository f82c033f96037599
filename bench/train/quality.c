#include "bench/train/quality.h"

#include "bench/train/model.h"
#include "kvstore/row/half.h"
#include "kvstore/row/hash.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

enum { RECORD_BYTES = sizeof(float) + 1, RECENT_EXAMPLES = 10000 };

/* AUC comes from counts in bins of the logit. Pairs within a bin, 1/4096 wide, count as ties. */
enum { LOGIT_RANGE = 16, BINS_PER_UNIT = 4096, BINS = 2 * LOGIT_RANGE * BINS_PER_UNIT };

static status io_failure(const char *what)
{
    return FAIL(STATUS_IO_ERROR, "cannot keep the predictions in %s: %s", what, strerror(errno));
}

status quality_open(quality *tally, const char *listing_path)
{
    if (!(tally->spool = tmpfile())) return io_failure("a temporary file");
    if (listing_path && !(tally->listing = fopen(listing_path, "we")))
        return io_failure(listing_path);
    return STATUS_OK;
}

void quality_close(quality *tally)
{
    if (tally->spool) (void)fclose(tally->spool);
    if (tally->listing) (void)fclose(tally->listing);
}

static double log_loss(double logit, uint8_t clicked)
{
    double against = clicked ? -logit : logit;
    return fmax(against, 0) + log1p(exp(-fabs(against)));
}

status quality_add(quality *tally, const float *logits, const uint8_t *labels, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint8_t record[RECORD_BYTES] = {labels[i]};
        memcpy(record + 1, &logits[i], sizeof(float));
        if (fwrite(record, sizeof record, 1, tally->spool) != 1)
            return io_failure("a temporary file");
        if (tally->listing &&
            fprintf(tally->listing, "%d\t%.12g\n", labels[i], probability_of(logits[i])) < 0)
            return io_failure("the --predictions file");
        tally->digest = hash_combine(tally->digest, bits_of_float(logits[i]));
        tally->count++;
        tally->recent_loss += (log_loss(logits[i], labels[i]) - tally->recent_loss) /
                              (double)MIN(tally->count, RECENT_EXAMPLES);
    }
    return STATUS_OK;
}

typedef struct bin {
    double with_label[2];
} bin;

static status read_second_half(quality *tally, bin *bins, double *mean_loss)
{
    uint64_t first = tally->count / 2;
    if (fseeko(tally->spool, (off_t)(first * RECORD_BYTES), SEEK_SET) != 0)
        return io_failure("a temporary file");
    double loss = 0;
    for (uint64_t i = first; i < tally->count; i++) {
        uint8_t record[RECORD_BYTES];
        if (fread(record, sizeof record, 1, tally->spool) != 1)
            return io_failure("a temporary file");
        float logit;
        memcpy(&logit, record + 1, sizeof logit);
        double place = fmin(fmax(((double)logit + LOGIT_RANGE) * BINS_PER_UNIT, 0), BINS - 1);
        bins[(size_t)place].with_label[record[0] != 0]++;
        loss += log_loss(logit, record[0]);
    }
    *mean_loss = loss / (double)(tally->count - first);
    return STATUS_OK;
}

/* NaN if all the labels are alike. */
static double area_under_curve(const bin *bins)
{
    double misses = 0, clicks = 0, ordered_pairs = 0;
    for (const bin *at = bins; at < bins + BINS; at++) {
        ordered_pairs += at->with_label[1] * (misses + at->with_label[0] / 2);
        misses += at->with_label[0];
        clicks += at->with_label[1];
    }
    return ordered_pairs / (misses * clicks);
}

status quality_report(quality *tally, report *results)
{
    if (tally->listing && fflush(tally->listing) != 0) return io_failure("the --predictions file");
    bin *bins;
    TRY(ALLOC(bins, BINS));
    double mean_loss = NAN;
    status result = read_second_half(tally, bins, &mean_loss);
    report_real(results, "auc", area_under_curve(bins));
    report_real(results, "log_loss", mean_loss);
    free(bins);
    label digest;
    (void)snprintf(digest.chars, sizeof digest.chars, "%016" PRIx64, tally->digest);
    report_string(results, "predictions_digest", digest.chars);
    return result;
}

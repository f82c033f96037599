#include "bench/sweep/plot.h"

#include "kvstore/base/arith.h"

#include <math.h>

status sweep_plot_write(const char *key, const char *subtitle, const sweep_point *points,
                        size_t count, plot_file *file)
{
    text out = {0};
    gnuplot_define_string(&out, "key", key);
    gnuplot_define_string(&out, "subtitle", subtitle);
    for (size_t i = 0; i < count; i++) {
        char variable[32];
        (void)snprintf(variable, sizeof variable, "value%zu", i + 1);
        gnuplot_define_string(&out, variable, points[i].value);
    }
    text_append(&out, "$points << END\n");
    for (const sweep_point *point = points; point < points + count; point++) {
        if (isnan(point->qps))
            text_append(&out, "NaN NaN NaN NaN\n");
        else
            text_append(&out, "%e %e %e %e\n", point->qps, 100 * point->hit_rate,
                        point->read_bytes / MIB, point->written_bytes / MIB);
    }
    text_append(&out, "END\n");
    return plot_file_write(file, &out, sweep_gp);
}

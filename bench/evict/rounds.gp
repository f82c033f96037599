# A column for each run: QPS, each rank's rounds, and each rank's memory, over time.
# plot.c defines the variables, and these blocks:
#   $points   an index for each run. A line has the time, QPS, and each rank's resident MiB
#   $rounds   a line has the run, the rank or -1 for any, the start and the end
height = 558
panel_width = 410

stats $points using 2 nooutput
most_qps = STATS_max
least_mib = 1e300
most_mib = 0
do for [rank = 0 : ranks - 1] {
    stats $points using 3 + rank nooutput
    least_mib = -max(-least_mib, -STATS_min)
    most_mib = max(most_mib, STATS_max)
}
field(line, i) = word($rounds[line], i) + 0
# Even the shortest round is a pixel wide.
round_end(line) = max(field(line, 4), field(line, 3) + 1.0 * seconds / panel_width)

eval begin_page
set xrange [0 : seconds]
set style rectangle behind fillstyle solid noborder
do for [run = 0 : 1] {
    left = margin + run * (panel_width + 38)
    set xtics tic_step(seconds) format ''
    unset xlabel

    name = 'Samples a second, shaded while any rank evicts'; top = 116; panel_height = 170
    low = 0; high = most_qps
    eval begin_panel
    eval fit_y
    set label value('heading'.run) at graph 0, screen 1 - 79.0 / height font 'Helvetica Bold,14' tc rgb ink
    do for [line = 1 : |$rounds|] {
        if (field(line, 1) == run && field(line, 2) < 0) {
            set object rectangle from field(line, 3), graph 0 to round_end(line), graph 1 fc rgb '#fdeccb'
        }
    }
    plot $points index run using 1:2 with lines linewidth 1.3 linecolor rgb ink
    eval end_panel

    name = 'Eviction rounds'; top = 318; panel_height = 40
    eval begin_panel
    set yrange [ranks : 0]
    set ytics ('' -1) # none in sight; `unset ytics` would forget their style
    do for [rank = 0 : ranks - 1] {
        if (run == 0 && (ranks <= 3 || rank == 0 || rank == ranks - 1)) {
            set label 'rank '.rank at graph 0, first rank + 0.425 right offset -1, 0 tc rgb grey
        }
    }
    do for [line = 1 : |$rounds|] {
        rank = field(line, 2)
        if (field(line, 1) == run && rank >= 0) {
            set object rectangle from field(line, 3), rank to round_end(line), rank + 0.85 fc rgb colour(rank)
        }
    }
    plot -1 # out of sight: a panel must plot something
    eval end_panel

    name = 'Resident memory of each rank, MiB'; top = 390; panel_height = 120
    low = least_mib; high = max(most_mib, least_mib + 1)
    eval begin_panel
    eval fit_y
    set xtics format '%g' offset 0, 0.3
    set xlabel 'Seconds' offset 0, 0.7 tc rgb grey
    # Rank 0 is wider, so that it still shows under a rank that keeps in step with it.
    plot for [rank = 0 : ranks - 1] $points index run using 1:3 + rank with lines \
        linewidth (rank ? 1.3 : 2.8) linecolor rgb colour(rank)
    eval end_panel
}
unset multiplot

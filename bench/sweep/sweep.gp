# QPS, the hit rate and disk traffic at each value of a key. Values need not be numbers, so they are
# evenly spaced, in the order that was given.
# plot.c defines `key`, `subtitle`, `value1`, `value2`, ..., and $points. A line of $points has QPS,
# the hit rate in percent, and the MiB read and written in a step, or NaN if memory ran out.
title = 'Training against '.key
height = 622
left = margin
panel_width = width - margin - 30
panel_height = 130
count = |$points|
array names[3] = ['Samples a second', "Hit rate, % of a batch's distinct ids", 'Disk traffic, MiB a step']

ran(i) = word($points[i], 1) ne 'NaN'
figure(i, field) = ran(i) ? word($points[i], field) + 0.0 : NaN

eval begin_page
set xrange [0.5 : count + 0.5]
unset xtics
do for [panel = 1 : 3] {
    name = names[panel]; top = 92 + (panel - 1) * (panel_height + 44)
    last_field = panel == 3 ? 4 : panel
    low = high = 0
    do for [i = 1 : count] for [field = panel : last_field] {
        if (ran(i)) { high = max(high, figure(i, field)) }
    }
    high = high > 0 ? high : 1
    eval begin_panel
    eval fit_y
    do for [i = 1 : count] {
        if (panel == 1 && !ran(i)) { set label 'out of memory' at i, graph 0.1 center tc rgb grey }
        if (panel == 3) { set label value('value'.i) at i, graph 0 center offset 0, -0.9 tc rgb grey }
    }
    if (panel == 3) {
        set label key at graph 0.5, 0 center offset 0, -2 tc rgb grey
        set key at graph 1, 1.03 bottom right maxrows 1 Left reverse samplen 1 textcolor rgb grey
    }
    plot for [field = panel : last_field] $points using ($0 + 1):(column(field)) with linespoints \
        linewidth 2 pointtype 7 pointsize 0.8 linecolor rgb colour(field - panel) \
        title (field == 3 ? 'read' : 'written')
    eval end_panel
}
unset multiplot

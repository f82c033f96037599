# What both plots share. Lengths are in pixels, from the top left corner.
if (GPVAL_VERSION < 5.4) { exit status 1 }

width = 960.0
margin = 78
ink = '#1f2328'
grey = '#57606a'
# Colour-blind readers can tell these apart.
colour(i) = word('#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #7b5fb0 #7f7f7f', i % 8 + 1)

max(a, b) = a > b ? a : b
short(n) = n >= 1e6 ? sprintf('%gM', n / 1e6) : n >= 1e3 ? sprintf('%gk', n / 1e3) : sprintf('%g', n)
# A round step that divides `span` into five parts or fewer.
tic_step(span) = (power = 10.0**floor(log10(span / 5.0)), \
                  power * (span <= 10 * power ? 2 : span <= 25 * power ? 5 : 10))

set encoding utf8
set border 0
set grid ytics linetype 1 linecolor '#e1e4e8'
set tics scale 0 nomirror textcolor rgb grey
unset key

# gnuplot has no procedures, so each of these is a string to `eval`.

# Takes `height`, `title` and `subtitle`.
begin_page = "\
    set terminal svg size width, height fixed noenhanced font 'Helvetica,12' background 'white'; \
    set label 1 title at screen margin / width, 1 - 25.0 / height font 'Helvetica Bold,17' tc rgb ink; \
    set label 2 subtitle at screen margin / width, 1 - 46.0 / height tc rgb grey; \
    set multiplot"

# Takes `name`, `left`, `top`, `panel_width` and `panel_height`.
begin_panel = "\
    set lmargin at screen left / width; \
    set rmargin at screen (left + panel_width) / width; \
    set tmargin at screen 1 - 1.0 * top / height; \
    set bmargin at screen 1 - 1.0 * (top + panel_height) / height; \
    set label 3 name at graph 0, screen 1 - (top - 12.0) / height tc rgb grey"

# Takes `low` and `high`, and widens them to round tics. Only the leftmost panel shows numbers.
fit_y = "\
    step = tic_step(high - low); first = floor(low / step); last = ceil(high / step); \
    set yrange [first * step : last * step]; \
    set ytics (); \
    set for [tic = first : last] ytics add ((left == margin ? short(tic * step) : '') tic * step)"

end_panel = "unset label; unset object"

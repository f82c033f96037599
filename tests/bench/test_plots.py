"""--plot in sweep and evict, read back from the SVG that gnuplot draws."""

import json
import re
from xml.etree import ElementTree

from running import BenchCase, run

TINY = "--tables 1 --rows 3000 --batch 64"
SWEEP = f"sweep {TINY} --steps 6 --warmup 2"
EVICT = f"evict {TINY} --trigger ID_COUNT --period 40"
BLUE, ORANGE, SHADE = "rgb(0,114,178)", "rgb(213,94,0)", "rgb(253,236,203)"


class Plots(BenchCase):
    def draw(self, words, *more, name="plot.svg", **how):
        done = run(*words.split(), *more, "--json", "--plot", self.folder / name, **how)
        self.assertEqual(done.returncode, 0, done.stderr.decode())
        self.assertNotIn("/dev/stdin", done.stderr.decode(), "gnuplot has warned")
        self.picture = ElementTree.parse(self.folder / name)
        return json.loads(done.stdout)

    def labels(self):
        return ["".join(text.itertext()) for text in self.picture.findall(".//{*}text")]

    def shapes(self, tag, attribute, colour):
        found = self.picture.findall(f".//{{*}}{tag}")
        return [shape for shape in found if shape.get(attribute, "").replace(" ", "") == colour]

    def test_a_sweeps_points_stand_at_their_figures(self):
        got = self.draw(
            f"{SWEEP} --set eviction.check_interval=2 --key eviction.triggers.ID_COUNT.above "
            "--values 9000,2000,500"
        )
        heights = [
            float(re.search(r",([\d.]+)\)", dot.get("transform"))[1])
            for dot in self.shapes("use", "color", BLUE)
        ]
        self.assertEqual(len(heights), 3 * 3 + 1)  # one is in the legend
        for y, point in zip(heights[3:6], got["points"], strict=True):
            # The second panel has 100% at 266 pixels from the top, and is 130 high.
            self.assertAlmostEqual(y, 266 + 130 * (1 - point["hit_rate"]), delta=1)

    def test_a_sweep_names_the_values_that_ran_out_of_memory(self):
        for values, failed in ("1MiB,auto", 1), ("1MiB,2MiB", 2), ("auto", 0):
            self.draw(f"{SWEEP} --values {values}")
            self.assertEqual(self.labels().count("out of memory"), failed)

    def test_each_ranks_rounds_and_memory_are_drawn(self):
        together, alone = self.draw(f"{EVICT} --steps 120", ranks=2)["ID_COUNT"]["runs"]
        bars = [self.shapes("polygon", "fill", colour) for colour in (BLUE, ORANGE, SHADE)]
        self.assertEqual(len(bars[0] + bars[1]), 2 * (together["rounds"] + alone["rounds"]))
        # Ranks that evict together share a shade.
        self.assertGreater(len(bars[2]), len(bars[0]))
        self.assertLess(len(bars[2]), len(bars[0] + bars[1]))
        for colour in BLUE, ORANGE:
            self.assertEqual(len(self.shapes("path", "stroke", colour)), 2)
        heading = f"sync: local loses {alone['lost_percent']:.1f}% of its time to rounds"
        self.assertLessEqual({heading, "rank 0", "rank 1"}, set(self.labels()))

    def test_a_run_without_rounds_is_drawn(self):
        self.draw(f"{EVICT} --steps 1 --set eviction.check_interval=1000")
        self.assertEqual(self.shapes("polygon", "fill", SHADE), [])

    def test_users_text_stays_text(self):
        table = "a_b^c@d`echo`'\"%s\\n<i>&#x41;é$x"
        config = self.folder / "config"
        config.write_text(json.dumps({"tables": [{"name": table, "dim": 4}]}))
        key = f"tables.{table}.optimizer.lr"
        self.draw("sweep --rows 100 --steps 1 --values 0.1 --key", key, "--config", config)
        self.assertLessEqual({key, f"Training against {key}"}, set(self.labels()))

        ends = ["`echo a`", "it's", 'a"b', "x_1^{2}", "100%d", "\\101\\U+221E", "&amp;]]>", "@key;"]
        for end in ends:
            value = f"{self.folder}/{end}"
            self.draw(f"{SWEEP} --key scratch --values", value, name=f"|{end}.svg")
            self.assertIn(value, self.labels())

    def test_without_gnuplot_no_rank_starts_and_the_old_plot_stays(self):
        plot = self.folder / "plot.svg"
        plot.write_text("old")
        for words in SWEEP, EVICT:
            for ranks in 1, 2:
                self.assert_refused(
                    f"{words} --steps 10M --plot",
                    plot,
                    ranks=ranks,
                    through=["env", f"PATH={self.folder}"],
                    status=1,
                    message="Install gnuplot-nox",
                )
        self.assertEqual(plot.read_text(), "old")

    def test_a_file_that_cannot_be_written_is_named(self):
        missing = self.folder / "missing" / "plot.svg"
        self.assert_refused(
            f"{EVICT} --steps 10M --plot", missing, ranks=2, status=1, message=f"write {missing}"
        )
        self.assert_refused(
            f"{SWEEP} --values auto --plot /dev/full", status=1, message="No space left"
        )

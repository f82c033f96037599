"""The train mode, and the demo."""

import bisect
import gzip
import math
import random
import re
import subprocess
import sys

from running import BUILD, ROOT, BenchCase


def made_up_ratings(count):
    """Users who like every item or none, so that there is something to learn."""
    draw = random.Random(1)
    users = [draw.randrange(300) for _ in range(count)]
    return "".join(
        f"{user},{draw.randrange(900)},{5 if user % 2 else 2},{60 * line}\n"
        for line, user in enumerate(users)
    ).encode()


def total(report, key):
    return sum(table[key] for table in report["tables"])


class RealLogs(BenchCase):
    def test_a_quarter_of_the_rows_in_memory_gives_the_same_predictions(self):
        log = self.real_log("movietweetings/ratings.csv")
        for ranks in (1, 2):
            whole = self.report("train", log, ranks=ranks)
            self.assertEqual((whole["examples"], total(whole, "inserts")), (141_695, 33_692))
            self.assertGreaterEqual(whole["auc"], 0.78)
            limits = [
                f"--set=tables.{table['name']}.eviction.triggers.ID_COUNT.above="
                f"{table['inserts'] // 4}"
                for table in whole["tables"]
            ]
            tight = self.report("train --set eviction.check_interval=5", log, *limits, ranks=ranks)
            self.assertLess(total(tight, "rows_in_memory"), 0.27 * 33_692)
            self.assertGreater(total(tight, "disk_reads"), 10_000)
            self.assertEqual(tight["predictions_digest"], whole["predictions_digest"])

    def test_the_other_logs_train(self):
        for name, flags, kind, examples, least_auc in (
            ("movielens/ratings.csv", "--sort", "movielens", 100_836, 0.72),
            ("movietweetings/head.dat", "", "movielens", 5000, 0.55),
            ("criteo/day_0_sample.tsv", "", "criteo", 8324, 0.6),
        ):
            got = self.report(f"train {flags}", self.real_log(name))
            self.assertEqual((got["format"], got["examples"]), (kind, examples))
            self.assertGreater(got["auc"], least_auc)


class MadeUpLogs(BenchCase):
    def test_auc_and_log_loss_are_those_of_the_second_half(self):
        path = self.folder / "predictions"
        got = self.report("train --samples 20001 --predictions", path)
        lines = [line.split() for line in path.read_text().splitlines()]
        self.assertEqual(len(lines), 20_001)
        clicks = [float(chance) for label, chance in lines[10_000:] if label == "1"]
        misses = sorted(float(chance) for label, chance in lines[10_000:] if label == "0")
        pairs = sum(bisect.bisect_left(misses, p) + bisect.bisect(misses, p) for p in clicks) / 2
        self.assertAlmostEqual(got["auc"], pairs / len(clicks) / len(misses), delta=1e-4)
        loss = -sum(map(math.log, clicks + [1 - chance for chance in misses])) / 10_001
        self.assertAlmostEqual(got["log_loss"], loss, delta=1e-6)

    def test_a_batch_is_predicted_before_it_is_learned(self):
        draw = random.Random(2)
        noise = "".join(f"{line},{line},{draw.choice((1, 5))},1\n" for line in range(8000))
        self.assertAlmostEqual(self.report("train -", stdin=noise.encode())["auc"], 0.5, delta=0.04)

    def test_files_pipes_and_ranks_give_the_same_model(self):
        log = made_up_ratings(5001)
        (self.folder / "log").write_bytes(log)
        plain = self.report("train", self.folder / "log")
        self.assertGreater(plain["auc"], 0.99)
        piped = self.report("train --threads 2 -", stdin=gzip.compress(log))
        self.assertEqual(piped["predictions_digest"], plain["predictions_digest"])
        shared = self.report("train", self.folder / "log", ranks=3)
        self.assertEqual(shared["examples"], 5001)
        self.assertAlmostEqual(shared["log_loss"], plain["log_loss"], delta=1e-5)

    def test_columns_name_any_layout(self):
        log = made_up_ratings(500)
        rows = (line.split(b",") for line in log.splitlines())
        other = b"".join(b"%s x %s %d\n" % (row[0], row[1], row[2] == b"5") for row in rows)
        got = self.report("train --columns user,-,item,label -", stdin=other)
        plain = self.report("train -", stdin=log)
        self.assertEqual(got["predictions_digest"], plain["predictions_digest"])

    def test_the_hashing_trick_has_that_many_rows(self):
        got = self.report("train --hash-rows 50 -", stdin=made_up_ratings(3000))
        self.assertEqual(total(got, "inserts"), 50)

    def test_a_ttl_goes_by_the_logs_clock(self):
        config = self.folder / "policy.yaml"
        config.write_text(
            "eviction: {order: score, expire: {ttl: 30min}, check_interval: 1, check_lag: 0,"
            " spread: 1, triggers: {ITERATION: {every: 1}}}"
        )
        hourly = "".join(f"{hour},{hour},5,{3600 * hour}\n" for hour in range(20))
        got = self.report("train --batch 1 - --config", config, stdin=hourly.encode())
        self.assertGreaterEqual(total(got, "dropped"), 2 * 18)

    def test_a_bad_line_stops_every_rank(self):
        (self.folder / "log").write_bytes(made_up_ratings(12_000) + b"1,2,three,4\n")
        for ranks in (1, 2):
            self.assert_refused(
                "train", self.folder / "log", ranks=ranks, status=1, message="line 12001: column 3"
            )

    def test_the_table_of_policies_shows_that_spill_loses_nothing(self):
        (self.folder / "log").write_bytes(made_up_ratings(3000))
        command = [sys.executable, ROOT / "bench" / "policies.py", BUILD, self.folder / "log"]
        table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        whole, *cells = re.findall(r"\d\.\d{3}", table)
        self.assertEqual(cells[:4], [whole] * 4)
        self.assertLess(max(map(float, cells[4:])), float(whole))


class Demo(BenchCase):
    def test_rounds_start_together_on_both_ranks_and_all_tables(self):
        shown = subprocess.run(
            [ROOT / "bench" / "demo.sh", BUILD], capture_output=True, text=True, check=True
        ).stdout
        # Rank, first step, last step, the rank that was short, and tables that lost rows.
        rounds = re.findall(r"^ +(\d) +(\d+) +(\d+) +FREE_MEM +(\d) +(\d)", shown, re.MULTILINE)
        self.assertGreaterEqual(len(rounds), 4, shown)
        for first, second in zip(rounds[::2], rounds[1::2], strict=True):
            self.assertEqual((first[0], second[0]), ("0", "1"))
            self.assertEqual(first[1:3], second[1:3])
            self.assertEqual(second[3:], ("1", "4"))
        self.assertRegex(shown, "all_rounds_started_together +yes")

"""The train mode, and the demo."""

import bisect
import collections
import gzip
import itertools
import math
import operator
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

    def test_retrieval_needs_the_vector(self):
        log = self.real_log("movielens/ratings.csv")
        one, many = (self.report(f"train --task retrieval --sort --dim {n}", log) for n in (1, 16))
        self.assertGreater(many["auc"], one["auc"] + 0.05)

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

    def test_the_table_of_policies_gives_each_the_same_bytes(self):
        (self.folder / "log").write_bytes(made_up_ratings(3000))
        command = [sys.executable, ROOT / "bench" / "policies.py", BUILD, self.folder / "log"]
        shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        ids, whole = re.search(r"([\d,]+) ids, AUC is (.*)\.", shown).groups()
        rows = [line.strip("| ").split(" | ") for line in shown.splitlines()[4:]]
        table = {name: cells for name, *cells in rows}
        # 48 bytes of metadata and index, and for each weight a float of Adagrad's.
        full, smallest = 48 + 64 * (4 + 4), "decaying `lfu`, dim 16, bf16"
        self.assertEqual(table["`spill`"], [str(full), *[whole] * 4])
        self.assertEqual(table[smallest][0], str(48 + 16 * (2 + 4)))
        self.assertLess(float(table["`lru`"][1]), float(whole))
        self.assertGreater(float(table[smallest][4]), float(table["decaying `lfu`"][4]))
        hashed = int(ids.replace(",", "")) * full // 16 // (64 * (4 + 4))
        alone = self.report(f"train --dim 64 --hash-rows {hashed}", self.folder / "log")
        self.assertEqual(table["hashing"][4], f"{alone['auc']:.3f}")


def made_up_choices(count, loyalty):
    """Each user is in one of 8 groups, and chooses among its items with the chance `loyalty`."""
    draw = random.Random(3)
    users = [draw.randrange(80) for _ in range(count)]
    groups = [user % 8 if draw.random() < loyalty else draw.randrange(8) for user in users]
    items = [group + 8 * int(10 * draw.random() ** 3) for group in groups]
    return list(zip(users, items, strict=True))


def as_log(choices):
    return "".join(f"{user},{item}\n" for user, item in [("user", "item"), *choices]).encode()


def plain_retrieval(choices, batch, dim, start):
    """The model as docs/bench.md describes it, with gradients by finite differences of its loss."""
    rows = collections.defaultdict(lambda: [start] * dim)
    squares, last, chances = collections.Counter(), {}, []

    def predict(examples):
        loss, pairs = 0, []
        for own, (user, item, previous) in enumerate(examples):
            others = (examples[(own + k * batch // 16) % batch] for k in range(1, 16))
            items = [item] + [other[1] for other in others if other[0] != user and other[1] != item]
            query = [a + b for a, b in zip(rows[user], rows[previous], strict=True)]
            logits = [sum(map(operator.mul, query, rows[each])) / dim**0.5 for each in items]
            mine, *wrong = (1 / (1 + math.exp(-logit)) for logit in logits)
            if wrong:
                loss -= math.log(mine) + sum(math.log(1 - p) for p in wrong) / len(wrong)
                pairs += [mine, wrong[0]]
        return loss, pairs

    def slope(examples, row, at):
        was, losses = row[at], []
        for row[at] in (was + 1e-5, was - 1e-5):
            losses.append(predict(examples)[0])
        row[at] = was
        return (losses[0] - losses[1]) / 2e-5

    for first in range(0, len(choices), batch):
        examples = []
        for user, item in choices[first : first + batch]:
            examples.append((f"user {user}", item, last.get(user)))
            last[user] = item
        chances += predict(examples)[1]
        used = {key for example in examples for key in example}
        slopes = {key: [slope(examples, rows[key], at) for at in range(dim)] for key in used}
        for key, gradient in slopes.items():
            squares[key] += sum(g * g for g in gradient) / dim
            rate = 0.3 / (squares[key] ** 0.5 + 1e-8)
            rows[key] = [w - rate * g for w, g in zip(rows[key], gradient, strict=True)]
    return chances


class Retrieval(BenchCase):
    def auc(self, flags, choices, **how):
        (self.folder / "log").write_bytes(as_log(choices))
        return self.report(f"train --task retrieval {flags}", self.folder / "log", **how)["auc"]

    def test_predictions_are_those_of_a_plain_model(self):
        choices = [(user % 5, item % 7) for user, item in made_up_choices(80, 0.9)]
        alike = "{type: normal, mean: 0.5, std: 0}"
        starts = [f"--set=tables.{table}.init={alike}" for table in ("user", "item")]
        path = self.folder / "predictions"
        flags = "train - --task retrieval --batch 20 --dim 2 --predictions"
        self.report(flags, path, *starts, stdin=as_log(choices))
        lines = [line.split() for line in path.read_text().splitlines()]
        self.assertEqual([label for label, _ in lines], ["1", "0"] * 80)
        for (_, got), expected in zip(lines, plain_retrieval(choices, 20, 2, 0.5), strict=True):
            self.assertAlmostEqual(float(got), expected, delta=1e-4)

    def test_the_vector_matters_and_popularity_does_not(self):
        choices = made_up_choices(8000, 1)
        # At best, a negative from the user's own group ties, and all others lose.
        pairs = itertools.pairwise(choices)
        ties = [a[1] % 8 == b[1] % 8 for a, b in pairs if a[0] != b[0] and a[1] != b[1]]
        best = 1 - sum(ties) / len(ties) / 2
        self.assertAlmostEqual(self.auc("--dim 16", choices), best, delta=0.02)
        self.assertAlmostEqual(self.auc("--dim 16", choices, ranks=3), best, delta=0.02)
        self.assertLess(self.auc("--dim 1", choices), 0.8)
        self.assertAlmostEqual(self.auc("--dim 16", made_up_choices(8000, 0)), 0.5, delta=0.02)

    def test_only_clicks_are_examples(self):
        log = b"user_id,item_id,click\n1,1,1\n2,2,0\n3,3,1\n"
        self.assertEqual(self.report("train --task retrieval -", stdin=log)["examples"], 2)
        self.assert_refused(
            "train --task retrieval -", stdin=b"a,b\n1,2\n", status=1, message="named `user`"
        )
        self.assert_refused("train --task retrieval", status=2, message="needs a file")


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

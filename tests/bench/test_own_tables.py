"""The user's own tables and logs in qps, evict and sweep. No test depends on a time."""

import random

from running import BenchCase

TABLES = """
tables:
  - {name: user, dim: 8}
  - name: item
    dim: 20
    dtype: fp16
    pooling: mean
    optimizer: adam
    features: [cart, {name: history, pooling: none}]
"""
TINY = "--rows 3000 --batch 64 --steps 6 --warmup 2"
# Tables that are cut to 500 rows at every second step.
TIGHT = "--set eviction.check_interval=2 --set eviction.triggers.ID_COUNT.above=500"


class OwnCase(BenchCase):
    def file(self, name, contents):
        (self.folder / name).write_text(contents)
        return self.folder / name

    def log(self, count):
        """Rows of a time, a user and two items."""
        draw = random.Random(3)
        rows = [(60 * i, *(draw.randrange(400) for _ in range(3))) for i in range(count)]
        return rows, self.file("log", "".join("{},{},{},{}\n".format(*row) for row in rows))


class Tables(OwnCase):
    def test_the_report_names_the_tables_and_the_settings(self):
        got = self.report(
            f"qps {TINY} --rows-of user=5k --bag-of user=1 --bag-of history=3 "
            "--set eviction.order=lfu --config /dev/stdin",
            stdin=TABLES.encode(),
        )
        self.assertEqual(
            [tuple(table.values()) for table in got["table_list"]],
            [
                ("user", 5000, 8, "rowwise_adagrad", "fp32", 1, 1),
                ("item", 3000, 20, "adam", "fp16", 2, 13),
            ],
        )
        self.assertEqual((got["workload"], got["peer"], got["hit_rate"]), ("config", "none", 1))
        self.assertEqual(got["ranks"][0]["rows_in_memory"], 8000)
        ours = got["training"]["ebbkv"]
        self.assertAlmostEqual(ours["ids_per_second"] / ours["qps"], 14, places=4)
        self.assertEqual(got["policy"], got["config"]["eviction"])
        self.assertEqual(got["policy"]["order"], "lfu")
        self.assertNotIn("with_enough_memory", got)

    def test_eviction_changes_no_output_and_is_compared_with_enough_memory(self):
        config = self.file("config", TABLES)
        for ranks in (1, 2):
            whole = self.report(f"qps {TINY} --config", config, ranks=ranks)
            tight = self.report(f"qps {TINY} {TIGHT} --prefetch --config", config, ranks=ranks)
            self.assertEqual((tight["output_crc"], tight["prefetch"]), (whole["output_crc"], True))
            self.assertLess(tight["hit_rate"], 0.9)
            self.assertTrue(0 < tight["share_in_memory"] < whole["share_in_memory"] == 1)
            enough = tight["with_enough_memory"]
            ratio = enough["qps"] / tight["training"]["ebbkv"]["qps"]
            self.assertAlmostEqual(enough["times_faster"] / ratio, 1, places=5)

    def test_the_configs_checkpoints_are_left_alone(self):
        config = self.file("config", f"path: {self.folder / 'real'}{TABLES}")
        self.report(f"qps {TINY} --config", config)
        self.assertFalse((self.folder / "real").exists())

    def test_a_policy_alone_keeps_the_named_tables(self):
        config = self.file("config", "tables: [{name: t1, eviction: {order: lfu}}]")
        got = self.report(f"qps {TINY} --config", config)
        self.assertEqual((got["workload"], got["tables"]), ("hot", 8))
        self.assertEqual(got["config"]["tables"][1]["eviction"]["order"], "lfu")

    def test_flags_that_would_be_ignored_are_refused(self):
        config = self.file("config", TABLES)
        for flags, message in (
            ("--dim 4", "--dim cannot change the config's tables"),
            ("--peer dense", "runs only the named workloads"),
            ("--rows-of usr=5", "such as user, not 'usr=5'"),
            ("--bag-of cart=0", "--bag-of: expected a whole number from 1"),
            ("--workload hot --rows-of user=5", "--rows-of needs a --config"),
            ("--columns a,b", "--columns needs a --log"),
            ("--log - --zipf=1", "--zipf cannot go with --log"),
        ):
            self.assert_refused(f"qps {flags} --config", config, status=2, message=message)


class Logs(OwnCase):
    COLUMNS = "--columns time,User,cart,history"

    def test_each_feature_replays_its_field(self):
        rows, log = self.log(410)
        config = self.file("config", TABLES)
        used = rows[:400]
        distinct = len({row[1] for row in used}) + len({item for row in used for item in row[2:]})
        for ranks in (1, 2):
            got = self.report(
                f"qps --batch {20 // ranks} {self.COLUMNS} --log",
                log,
                "--config",
                config,
                ranks=ranks,
            )
            self.assertEqual((got["workload"], got["warmup"], got["steps"]), ("log", 2, 18))
            self.assertEqual(sum(rank["rows_in_memory"] for rank in got["ranks"]), distinct)

    def test_a_header_names_the_fields_and_needs_no_label(self):
        log = self.file("log", "user,cart,history\n" + "ann,1,2\nbob,3,4\n" * 20)
        got = self.report("qps --batch 4 --log", log, "--config", self.file("config", TABLES))
        self.assertEqual(got["ranks"][0]["rows_in_memory"], 6)

    def test_the_hit_rate_is_that_of_the_log(self):
        rows, log = self.log(400)
        got = self.report("qps --batch 20 --warmup 0 --dim 4 --columns=-,user,-,- --log", log)
        self.assertEqual([(t["name"], t["dim"]) for t in got["table_list"]], [("user", 4)])
        asked = sum(len({row[1] for row in rows[at : at + 20]}) for at in range(0, 400, 20))
        self.assertAlmostEqual(got["hit_rate"], 1 - len({row[1] for row in rows}) / asked)

    def test_a_ttl_goes_by_the_logs_clock(self):
        _, log = self.log(400)
        config = self.file(
            "config",
            "eviction: {expire: {ttl: 1h}, check_interval: 2, triggers: {ITERATION: {every: 2}}}",
        )
        got = self.report(f"qps --batch 20 {self.COLUMNS} --log", log, "--config", config)
        self.assertGreater(got["ranks"][0]["dropped"], 400)

    def test_a_log_that_does_not_fit_is_refused(self):
        _, log = self.log(100)
        config = self.file("config", TABLES)
        for words, status, message in (
            (f"qps {self.COLUMNS}", 2, "the log has 0 batches of 2048 samples"),
            (f"evict --batch 10 {self.COLUMNS}", 2, "the run needs 1075"),
            ("qps --batch 10 --columns time,user,a,b", 2, "no field for the feature cart"),
            ("qps --columns a,b,c,d,e,f", 1, "line 1: expected the 6 columns"),
        ):
            self.assert_refused(
                words, "--log", log, "--config", config, status=status, message=message
            )


class Sweep(OwnCase):
    def test_each_value_gives_the_figures_of_qps(self):
        config = self.file("config", TABLES)
        flags = f"{TINY} --set eviction.check_interval=2 --config"
        values = ["off", "{above: 2000, target: 1500}", "{above: 500}"]
        got = self.report(
            f"sweep --key eviction.triggers.ID_COUNT {flags}",
            *(config, "--values", ", ".join(values)),
        )
        self.assertEqual([point["value"] for point in got["points"]], values)
        whole, some, few = got["points"]
        self.assertEqual(
            (whole["hit_rate"], whole["read_mib_per_step"], whole["rounds"]), (1, 0, 0)
        )
        self.assertTrue(1 > some["hit_rate"] > few["hit_rate"])
        self.assertTrue(0 < some["read_mib_per_step"] < few["read_mib_per_step"])
        self.assertEqual(few["hit_rate"], self.report(f"qps {TIGHT} {flags}", config)["hit_rate"])

    def test_bad_values_are_refused(self):
        config = self.file("config", TABLES)
        for flags, status, message in (
            ("--key seed", 2, "needs --values"),
            ("--values 1GiB,,2GiB", 2, "--values: expected"),
            ("--memory-limit 1GiB", 2, "as --values"),
            ("--values 1GiB,2", 1, "unit"),
            ("--key eviction.check_intervl --values 1", 1, "check_interval"),
            ("--key tables.user.dim --values 8,16", 1, "tables.user.dim=16 changes the shape"),
        ):
            self.assert_refused(f"sweep {flags} --config", config, status=status, message=message)


class Limits(OwnCase):
    """These set memory limits, which a sanitizer's own memory would count against."""

    def test_a_sweep_finds_limits_that_hold_fewer_and_fewer_rows(self):
        got = self.report(
            "sweep --tables 1 --rows 40k --dim 1024 --batch 16 --steps 20 --warmup 20"
        )
        first, *_, last = got["points"]
        self.assertEqual((first["value"], first["hit_rate"]), ("auto", 1))
        self.assertLess(last["hit_rate"], 0.9)
        for point in got["points"][1:]:
            self.assertLess(point["resident_mib"], int(point["value"].removesuffix("MiB")))

    def test_a_limit_that_is_too_low_is_a_result(self):
        low, high = self.report(f"sweep {TINY} --values 1MiB,1GiB")["points"]
        self.assertEqual((low["qps"], high["hit_rate"]), (None, 1))

    def test_evict_keeps_to_its_period_when_dropped_ids_come_back(self):
        config = self.file("config", "eviction: {triggers: {ID_COUNT: {above: 9}}}" + TABLES)
        words = "evict --batch 64 --rows-of user=5k --period 40 --steps 160"
        got = self.report(f"{words} --trigger ID_COUNT --config", config, ranks=2)
        self.assertEqual([table["name"] for table in got["table_list"]], ["user", "item"])
        for run in got["ID_COUNT"]["runs"]:
            self.assertAlmostEqual(run["rounds"], 4, delta=1)
        self.assert_refused(f"{words} --config", config, status=1, message="raise --period")

"""The timed modes at tiny sizes, and the command line. No test depends on a time."""

import runpy

from running import ROOT, BenchCase, run

TINY = "--tables 3 --rows 3000 --batch 64 --steps 6 --turn 2 --warmup 2"


class Qps(BenchCase):
    def test_the_dense_baseline_gives_the_stores_outputs(self):
        for flags, dim, bag in (
            ("--workload hot", 64, 10),
            ("--workload uniform --threads 2 --optimizer adam", 64, 10),
            ("--workload onehot --pooling none --optimizer sgd", 16, 1),
            ("--dim 13 --workload wide --pooling mean", 13, 20),
        ):
            got = self.report(f"qps {TINY} {flags}")
            self.assertEqual((got["peer"], got["dim"], got["bag"]), ("dense", dim, bag))
            self.assertLess(got["output_difference"], 1e-5)
            self.assertEqual(got["ranks"][0]["rows_in_memory"], 9000)
            self.assertGreater(got["bytes_per_row"], 4 * dim)
            for call in (got["training"], got["lookup"]):
                ours = call["ebbkv"]
                self.assertAlmostEqual(ours["ids_per_second"] / ours["qps"], 3 * bag, places=4)
                self.assertEqual(set(call["speed_over_peer"]), {"median", "least", "most"})

    def test_python_reads_the_workloads_that_c_has(self):
        workloads = runpy.run_path(ROOT / "bench" / "workloads.py")["WORKLOADS"]
        self.assertIn(f"--workload {'|'.join(workloads)}\n", run("qps", "--help").stdout.decode())
        for name, ours in workloads.items():
            got = self.report(
                f"qps --workload {name} --rows 10 --batch 1 --steps 1 --warmup 0 --peer none "
                "--memory-share 0 --memory-limit auto"
            )
            self.assertEqual(
                (got["tables"], got["dim"], got["bag"], got["zipf"], got["pooling"] != "none"),
                (ours.tables, ours.dim, ours.bag, ours.zipf, ours.pooled),
            )
        self.assertEqual((workloads["wide"].rows, workloads["wide"].batch), (100_000, 512))
        self.assertEqual(
            [name for name in workloads if workloads[name].evicts], ["drift", "tiered"]
        )

    def test_direct_reads_reach_the_store(self):
        for flags, wanted in ("", False), ("--direct-reads", True):
            got = self.report(f"qps {TINY} {flags}")
            self.assertEqual(got["direct_reads"], wanted)
            self.assertEqual(got["config"]["disk"]["direct_reads"], wanted)

    def test_the_traffic_limit_is_timed_but_not_compared(self):
        for flags in ("--threads 2", "--pooling none --dim 13 --optimizer adam"):
            got = self.report(f"qps {TINY} --peer traffic {flags}")
            self.assertEqual((got["peer"], got["output_difference"]), ("traffic", None))
            for call in (got["training"], got["lookup"]):
                self.assertGreater(call["peer"]["ids_per_second"], 0)

    def test_a_store_that_learns_otherwise_differs_from_its_baseline(self):
        got = self.report(f"qps {TINY} --set optimizer.lr=0.02")
        self.assertGreater(got["output_difference"], 1e-3)

    def test_tiered_reads_from_disk_beside_rocksdb(self):
        got = self.report(
            "qps --workload tiered --tables 2 --rows 10k --dim 1024 --batch 16 --steps 10 "
            "--warmup 10 --memory-share 0.6"
        )
        self.assertEqual((got["peer"], got["prefetch"]), ("rocksdb", True))
        self.assertLess(got["output_difference"], 1e-5)
        self.assertGreater(got["ranks"][0]["disk_reads"], 0)

    def test_drift_goes_through_rounds_on_each_rank(self):
        got = self.report(
            f"qps --workload drift {TINY} --steps 100 --new-ids 10% --set eviction.action=drop "
            "--set eviction.check_interval=10 --set eviction.triggers.ID_COUNT.above=5000",
            ranks=2,
        )
        self.assertIn(got["eviction"]["steps_inside_rounds"], range(1, 100))
        self.assertEqual([window["end_step"] for window in got["windows"]], [*range(10, 101, 10)])
        self.assertTrue(all(rank["dropped"] > 0 for rank in got["ranks"]))


class Grow(BenchCase):
    def test_a_table_grows_in_ten_stages(self):
        got = self.report("grow --rows 20k --batch 40 --zipf 1.05")
        self.assertEqual([stage["rows"] for stage in got["stages"]], [*range(2000, 20_001, 2000)])


class Checkpoint(BenchCase):
    def test_later_checkpoints_write_a_small_share(self):
        got = self.report(
            "checkpoint --rows 40k --repeats 1 --batch 256 --folder", self.folder, ranks=2
        )
        first, second = got["checkpoints"]
        self.assertGreater(first["bytes"], 40_000 * 64 * 4)
        self.assertTrue(0.005 < second["bytes_over_first"] < 0.02)
        self.assertGreater(got["background"]["steps"], 1)
        self.assertEqual(list(self.folder.glob("ebbkv-bench-*")), [])

    def test_refreshes_leave_the_cache_full(self):
        got = self.report("serve --rows 40k --repeats 2 --seconds 0.05 --folder", self.folder)
        self.assertEqual(len(got["refreshes"]), 2)
        self.assertEqual((got["rows_in_memory"], got["disk_reads"]), (40_000, 0))


class Overfill(BenchCase):
    def test_a_reader_gives_back_several_times_the_limit(self):
        got = self.report(
            "overfill --memory-limit 96MiB --times 3 --dim 1024 --folder", self.folder
        )
        self.assertEqual(got["reader"]["rows_listed"], 3 * 96 * 2**20 // 4096)
        self.assertLess(got["written_over_spilled"], 1.1)
        self.assertEqual(list(self.folder.glob("ebbkv-bench-*")), [])


class Evict(BenchCase):
    def test_rounds_are_together_only_with_all_reduce(self):
        got = self.report(
            "evict --tables 2 --rows 1000 --dim 512 --batch 50 --new-ids 40% --period 40 "
            "--steps 120",
            ranks=2,
        )
        for trigger in ("FREE_MEM", "MEM_UTIL", "ID_COUNT", "ITERATION"):
            together, alone = got[trigger]["runs"]
            self.assertEqual((together["sync"], together["share_together"]), ("all_reduce", 1))
            self.assertGreater(alone["rounds"], 0)
            sizes = [row["ranks"] for row in got[trigger]["projection_not_measured"]]
            self.assertEqual(sizes, [64, 1024])
        self.assertEqual(got["ID_COUNT"]["runs"][1]["share_together"], 0)


class CommandLine(BenchCase):
    def test_every_mode_has_help(self):
        for mode in ("qps", "sweep", "evict", "train", "grow", "checkpoint", "serve", "overfill"):
            self.assertIn(mode, run("--help").stdout.decode())
            self.assertIn("--config FILE", run(mode, "--help").stdout.decode())

    def test_bad_flags_are_named(self):
        for words, message in (
            ("", "no mode was given"),
            ("fly", "unknown mode 'fly'"),
            ("qps --worklod hot", "unknown flag --worklod"),
            ("qps --workload cold", "expected hot|uniform|"),
            ("qps --work hot", "unknown flag --work;"),
            ("qps -x", "unknown flag -x;"),
            ("qps --rows", "--rows needs N"),
            ("qps --rows --json", "--rows needs N"),
            ("qps --dim 4097", "--dim: expected a whole number from 1 to 4096, not '4097'"),
            ("qps --batch 1.5", "--batch: expected a whole number"),
            ("qps --batch 100M", "more than 268435456 ids"),
            ("qps --json=no", "--json takes no value"),
            ("qps hot", "unexpected argument 'hot'"),
            ("qps --workload drift --peer dense", "would count against"),
            ("train --sort", "need a file of ratings"),
            ("grow --new-ids 0", "expected 10 to 100M"),
            ("evict --memory-limit 1GiB", "sets its own memory limits"),
        ):
            self.assert_refused(words, status=2, message=message)

    def test_bad_settings_are_named(self):
        (self.folder / "config").write_text("tables: [{name: other, dim: 4}]")
        for flags, message in (
            (["--set", "eviction.acton=drop"], "acton"),
            (["--set", "seed"], "expected KEY=VALUE"),
            (["--memory-limit", "512"], "unit"),
            (["--device", "gpu"], "expected cpu or cuda:N"),
            (["--workload", "hot", "--config", self.folder / "config"], "the config adds tables"),
        ):
            self.assert_refused(f"qps {TINY}", *flags, status=1, message=message)

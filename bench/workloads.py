"""The named workloads, read from the table in workloads.h that ebbkv-bench is built with."""

import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    dim: int
    batch: int
    bag: int
    zipf: float  # 0 is uniform
    pooled: bool
    memory_share: float  # MEM_UTIL's `above` over the weights' bytes, or 0
    warmup: int  # steps
    evicts: bool  # it has new ids, or too little memory for its rows


def _read(table: str) -> dict[str, Workload]:
    columns = re.findall(r"/\* +(name .*?)\*/", table)[0].split()
    workloads = {}
    for line in re.findall(r"^ +X\((.*)\)", table, re.MULTILINE):
        row = dict(zip(columns, re.split(r", *", line), strict=True))
        workloads[row["name"]] = Workload(
            tables=int(row["tables"]),
            rows=int(row["rows"]),
            dim=int(row["dim"]),
            batch=int(row["batch"]),
            bag=int(row["bag"]),
            zipf=float(row["zipf"]),
            pooled=row["pooling"] != "NONE",
            memory_share=float(row["memory_share"]),
            warmup=int(row["warmup"]),
            evicts=float(row["new_ids"]) > 0 or float(row["memory_share"]) > 0,
        )
    return workloads


WORKLOADS = _read(Path(__file__).with_suffix(".h").read_text())

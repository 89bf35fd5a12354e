"""Times linear_logp beside its peers on one GPU, and draws the chart. Run: python -m benchmarks.linear_logp"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.linear_logp.chart import draw

MAIN = ["16384x2048x151936", "4096x2048x151936"]
OTHERS = [
    "4096x1024x151936", "4096x4096x151936", "4096x2048x32768", "4096x2048x49152", "4096x2048x131072",
    "512x2048x151936", "65536x2048x151936", "512x1024x32768",
    "4096x2048x75968", "4096x2048x37984", "4096x4096x248320",
]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.linear_logp", description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=_shape, metavar="TOKENSxHIDDENxVOCAB", help="default: the docs'")
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="default: all that can be imported")
    parser.add_argument("--seconds", type=float, default=8, help="of timing for each shape (default: 8)")
    parser.add_argument("--json", type=Path, help="write the results here, after each shape")
    parser.add_argument("--chart", type=Path, help="draw the first shape here (needs matplotlib)")
    parser.add_argument("--replay", type=Path, metavar="JSON", help="print and draw earlier results; needs no GPU")
    args = parser.parse_args()
    if args.replay:
        report = json.loads(args.replay.read_text())
        for result in report["results"]:
            print(_table(result))
    else:
        report = _run(args.shapes or [_shape(text) for text in MAIN + OTHERS], args.peers, args.seconds, args.json)
    if args.chart:
        draw(report["results"][0], report["card"], args.chart)


def _shape(text: str) -> tuple[int, int, int]:
    tokens, hidden, vocab = map(int, text.split("x"))
    return tokens, hidden, vocab


def _run(shapes: list[tuple[int, int, int]], names: list[str] | None, seconds: float, path: Path | None) -> dict:
    import torch
    from benchmarks.linear_logp.contenders import PEERS
    from benchmarks.linear_logp.measure import Shape, measure

    if unknown := set(names or ()) - set(PEERS):
        sys.exit(f"No peer is called {', '.join(unknown)}. Choose from: {', '.join(PEERS)}.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU. To see the published figures, pass --replay and their JSON file.")
    peers = {}
    for name in PEERS if names is None else names:
        try:
            peers[name] = PEERS[name]()
        except ImportError as error:
            print(f"Leaving out {name}: {error}")
    report: dict[str, Any] = {"version": 1, "card": torch.cuda.get_device_name(), "torch": torch.__version__}
    report["results"] = []
    for shape in shapes:
        report["results"].append(measure(Shape(*shape), peers, seconds))
        torch.cuda.empty_cache()
        print(_table(report["results"][-1]), flush=True)
        if path:
            path.write_text(json.dumps(report, indent=1) + "\n")
    return report


def _table(result: dict[str, Any]) -> str:
    lines = ["\n{tokens} tokens, hidden {hidden}, vocabulary {vocab}".format(**result["shape"])]
    for part, title in (("forward", "forward"), ("both", "with backward")):
        lines.append(f"{title:20}{'ms':>9}{'±':>7}{'/cuBLAS':>9}{'MiB':>8}{'error':>9}")
        floor = result[part]["cuBLAS"].get("ms", float("nan"))
        for name, row in result[part].items():
            if "failed" in row:
                lines.append(f"  {name:18} {row['failed']}")
                continue
            error = f"{row['error']:9.1e}" if row["error"] is not None else ""
            times = f"{row['ms']:9.2f}{row['spread_ms']:7.2f}{row['ms'] / floor:9.3f}"
            lines.append(f"  {name:18}{times}{row['mib']:8.0f}{error}")
    for mode in ("fast", "lean"):
        dense, half = (result["backward_ms"][f"{mode} {kind}"] for kind in ("dense", "half"))
        lines.append(f"{mode} backward: {dense:.2f} ms; with half the gradients zero {half:.2f} ({half / dense:.3f})")
    return "\n".join(lines)


if __name__ == "__main__":
    main()

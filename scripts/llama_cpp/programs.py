"""Runs llama.cpp's own timing programs. Every result is in tokens a second."""

import dataclasses
import json
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from scripts.llama_cpp.convert import gguf_file
from specjax_kernels.host import thread_count

ATTENTION_FLAGS = ("-fa off", "-fa on")  # Either may be the faster.


class Speeds(NamedTuple):
    prefill: float
    decode: float


@dataclasses.dataclass(frozen=True)
class LlamaCpp:
    binaries: Path

    def run(self, program: str, model: Path, flags: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        common = ["-m", str(model), "-t", str(thread_count())]
        command = [str(self.binaries / program), *common, *flags.split(), *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)

    def short(self, model: str, flags: str, prompt: int, output: int, kind: str = "F16") -> Speeds:
        """Times prefill or decoding from an empty context. Only one of the two may have tokens."""
        result = self.run(
            "llama-bench", self.quantized(model, kind), f"{flags} -p {prompt} -n {output} -r 1 -o jsonl"
        )
        speed = json.loads(result.stdout)["avg_ts"]
        return Speeds(speed * bool(prompt), speed * bool(output))

    def batched(self, model: str, flags: str, prompt: int, output: int, rows: int = 1) -> Speeds:
        """Times prefill, and then decoding at that depth. The speeds are those of all rows together."""
        sizes = f"-c {rows * (prompt + 256)} -npp {prompt} -ntg {output} -npl {rows}"
        result = self.run("llama-batched-bench", gguf_file(model), f"{flags} {sizes} --output-format jsonl")
        record = json.loads(result.stdout)
        return Speeds(record["speed_pp"], record["speed_tg"])

    def quantized(self, model: str, kind: str) -> Path:
        whole = gguf_file(model)
        path = whole if kind == "F16" else whole.with_name(f"{whole.stem}-{kind}.gguf")
        if not path.exists():
            partial = path.with_suffix(".partial")
            subprocess.run(
                [self.binaries / "llama-quantize", whole, partial, kind], capture_output=True, check=True
            )
            partial.replace(path)
        return path

    def speculate(self, model: str, draft_model: Path, flags: str, text: str, output: int) -> float:
        flags += f" --temp 0 -c 4096 -n {output} --no-escape"
        result = self.run(
            "llama-speculative-simple", gguf_file(model), flags, "-md", str(draft_model), "-p", text
        )
        return float(re.findall(r"decoded .* speed: +([\d.]+)", result.stderr)[-1])

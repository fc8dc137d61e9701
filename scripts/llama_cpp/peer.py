"""Runs llama.cpp's own timing programs. Every result is in tokens a second."""

import dataclasses
import json
import re
import subprocess
from pathlib import Path

from scripts.llama_cpp.convert import gguf_file
from specjax_kernels.host import thread_count


@dataclasses.dataclass(frozen=True)
class Peer:
    binaries: Path

    def run(self, program: str, model: str, flags: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        common = ["-m", str(gguf_file(model)), "-t", str(thread_count())]
        command = [str(self.binaries / program), *common, *flags.split(), *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)

    def short(self, model: str, flags: str, prompt: int, output: int) -> float:
        """Prefill or decoding from an empty context, whichever has tokens."""
        result = self.run("llama-bench", model, f"{flags} -p {prompt} -n {output} -r 1 -o jsonl")
        return json.loads(result.stdout)["avg_ts"]

    def batched(self, model: str, flags: str, prompt: int, output: int, rows: int = 1) -> dict[str, float]:
        """`speed_pp` is prefill's, `speed_tg` decoding's at that depth, and `t` the seconds for both."""
        sizes = f"-c {rows * (prompt + 256)} -npp {prompt} -ntg {output} -npl {rows}"
        result = self.run("llama-batched-bench", model, f"{flags} {sizes} --output-format jsonl")
        return json.loads(result.stdout)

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
        flags += f" --spec-type draft-simple --temp 0 -c 4096 -n {output} --no-escape"
        result = self.run("llama-speculative-simple", model, flags, "-md", str(draft_model), "-p", text)
        return float(re.findall(r"decoded .* speed: +([\d.]+)", result.stderr)[-1])

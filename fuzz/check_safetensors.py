"""Compares hive.h's checkpoints with those of the safetensors package, in both directions.

    python fuzz/check_safetensors.py RESAVE HIVE

RESAVE is the program of resave.c, and HIVE that of examples/hive.c. Prints one line a check, and
exits non-zero at the first difference.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
Metadata = dict[str, str] | None

TIMEOUT_SECONDS = 120

NUMPY_DTYPES = {
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "u16": torch.uint16,
    "i32": torch.int32,
    "u32": torch.uint32,
    "i64": torch.int64,
    "u64": torch.uint64,
    "bool": torch.bool,
    "c64": torch.complex64,
}
TORCH_DTYPES = NUMPY_DTYPES | {
    "bf16": torch.bfloat16,
    "f8_e4m3": torch.float8_e4m3fn,
    "f8_e5m2": torch.float8_e5m2,
    "f8_e8m0": torch.float8_e8m0fnu,
    "f8_e4m3fnuz": torch.float8_e4m3fnuz,
    "f8_e5m2fnuz": torch.float8_e5m2fnuz,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

SHAPES = [(), (0,), (1,), (7,), (3, 0, 2), (5, 3), (1, 2, 1, 2, 1, 2, 1, 3)]
NAMES = ["layer.0.weight", "größe", "权重", "🐝", 'a"b\\c/d', "\t\n\x1b\x7f\x9b\u2028", " "]
METADATA: list[Metadata] = [None, {"format": "pt"}, {"": "\0"} | {name: name for name in NAMES}]


@dataclass(frozen=True)
class Setup:
    resave: str
    hive: str
    folder: Path


def expect(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"FAIL {problem}")


def describe(tensors: Tensors) -> list[list[object]]:
    """As resave.c does it, in the order of the names."""
    rows: list[list[object]] = []
    for name, tensor in sorted(tensors.items()):
        data = tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        digest = {"$binary": hashlib.sha256(data).hexdigest()}
        rows.append([name, DTYPE_NAMES[tensor.dtype], list(tensor.shape), digest])
    return rows


def random_tensors(dtypes: dict[str, torch.dtype]) -> Tensors:
    """Random bits, so with NaNs and subnormals, in each dtype and shape."""
    tensors = {}
    for word, dtype in dtypes.items():
        for index, shape in enumerate(SHAPES):
            count = torch.Size(shape).numel()
            limit = 2 if dtype == torch.bool else 256
            data = torch.randint(limit, ((count + 1) * dtype.itemsize,), dtype=torch.uint8)
            name = f"{NAMES[index % len(NAMES)]}{word}.{index}"
            tensors[name] = data.view(dtype)[:count].reshape(shape).clone()
    return tensors


def resave(setup: Setup, path: Path) -> subprocess.CompletedProcess[bytes]:
    command = [setup.resave, str(path), str(setup.folder / "ours")]
    return subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS, check=False)


def round_trip(setup: Setup, path: Path, tensors: Tensors, metadata: Metadata, kind: str) -> None:
    """hive.h must find these in the file, and the package must find them in hive.h's copy."""
    result = resave(setup, path)
    expect(result.returncode == 0, f"hive.h refused a file: {result.stderr!r}")
    seen = json.loads(result.stdout)
    expect(sorted(seen["tensors"]) == describe(tensors), "hive.h read other tensors")
    expect(seen["metadata"] == metadata, "hive.h read other metadata")
    with safetensors.safe_open(setup.folder / "ours", kind) as ours:
        names = ours.keys()
        loaded = {name: torch.asarray(ours.get_tensor(name), copy=True) for name in names}
        expect(describe(loaded) == describe(tensors), "the package read other tensors")
        expect(ours.metadata() == metadata, "the package read other metadata")


def check_torch_dtypes(setup: Setup) -> None:
    for metadata in METADATA:
        tensors = random_tensors(TORCH_DTYPES)
        safetensors.torch.save_file(tensors, setup.folder / "theirs", metadata)
        round_trip(setup, setup.folder / "theirs", tensors, metadata, "pt")


def check_numpy_dtypes(setup: Setup) -> None:
    for metadata in METADATA:
        tensors = random_tensors(NUMPY_DTYPES)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        safetensors.numpy.save_file(arrays, setup.folder / "theirs", metadata)
        round_trip(setup, setup.folder / "theirs", tensors, metadata, "np")


def check_packed_dtypes(setup: Setup) -> None:
    """Torch has no 6-bit floats, so both files go through the package's own parser."""
    for dtype, size in (("F4", 6), ("F6_E2M3", 9), ("F6_E3M2", 9)):
        entry = {"dtype": dtype, "shape": [3, 4], "data_offsets": [0, size]}
        header = json.dumps({"w": entry}).encode()
        theirs = len(header).to_bytes(8, "little") + header + os.urandom(size)
        (setup.folder / "theirs").write_bytes(theirs)
        expect(resave(setup, setup.folder / "theirs").returncode == 0, f"hive.h refused {dtype}")
        ours = safetensors.deserialize((setup.folder / "ours").read_bytes())
        expect(ours == safetensors.deserialize(theirs), f"the package read another {dtype}")


def check_shards(setup: Setup) -> None:
    """RESAVE makes small shards, and `hive average` one. Each replaces those before it."""
    import transformers  # which takes seconds

    transformers.logging.disable_progress_bar()
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    model, folder = transformers.LlamaForCausalLM(config), setup.folder / "sharded"
    model.save_pretrained(folder, max_shard_size="10KB")
    index = folder / "model.safetensors.index.json"
    average = [setup.hive, "average", str(index), "-o", str(index), "--group-size=1"]
    for command, is_one in (([setup.resave, str(index), str(index)], False), (average, True)):
        subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS, check=True)
        shards = set(json.loads(index.read_text())["weight_map"].values())
        expect((len(shards) == 1) == is_one, f"there are {len(shards)} shards")
        expect({each.name for each in folder.glob("*.safetensors")} == shards, "old shards stayed")
        loaded = transformers.LlamaForCausalLM.from_pretrained(folder).state_dict()
        expect(describe(loaded) == describe(model.state_dict()), "the loader read other tensors")


def check_padding(setup: Setup) -> None:
    """Names of each length give each amount of padding. A file may also have no tensor."""
    for length in range(9):
        tensors = {"w" * length: torch.randn(3, dtype=torch.float64)} if length else {}
        safetensors.torch.save_file(tensors, setup.folder / "theirs")
        round_trip(setup, setup.folder / "theirs", tensors, None, "pt")


def check_refusals(setup: Setup) -> None:
    path = setup.folder / "other"

    def expect_refusal(cause: str) -> None:
        result = resave(setup, path)
        expect(result.returncode == 1 and cause.encode() in result.stderr, f"{cause}: {result}")

    tensors = {"w": torch.ones(2)}
    whole = safetensors.torch.save(tensors)
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        expect_refusal("truncated" if size else "empty")
    torch.save(tensors, path)
    expect_refusal("zip archive, as torch.save writes")
    torch.save(tensors, path, _use_new_zipfile_serialization=False)
    expect_refusal("pickle")
    with path.open("wb") as file:
        np.save(file, np.ones(2))
    expect_refusal("NumPy array")


def random_model(batches: int) -> torch.nn.Module:
    """Each dtype that can be averaged, and an integer that counts the batches."""
    norm = torch.nn.BatchNorm1d(8)
    for _ in range(batches):
        norm(torch.randn(4, 8))
    dtypes = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
    return torch.nn.Sequential(norm, *(torch.nn.Linear(300, 200, dtype=each) for each in dtypes))


def average_files(setup: Setup, paths: list[Path], weights: list[int]) -> None:
    """In place, with one `hive average` for each."""
    environment = {name: os.environ[name] for name in os.environ if not name.startswith("HIVE_")}
    peers = []
    try:
        for path, weight in zip(paths, weights, strict=True):
            command = [setup.hive, "average", str(path), "-o", str(path), "--name=check"]
            command += [f"--group-size={len(paths)}", f"--weight={weight}", "--wait=60"]
            peer = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
            )
            peers.append(peer)
            line = peer.stdout.readline() if peer.stdout else ""
            environment.setdefault("HIVE_PEERS", line.removeprefix("listening on "))
        for peer in peers:
            _, messages = peer.communicate(timeout=TIMEOUT_SECONDS)
            expect(peer.returncode == 0, messages)
    finally:
        for peer in peers:
            peer.kill()
            peer.wait()


def check_averaged_models(setup: Setup) -> None:
    weights = [1, 2, 5]
    states = [random_model(batches).state_dict() for batches in weights]
    paths = [setup.folder / f"model-{weight}" for weight in weights]
    for state, path in zip(states, paths, strict=True):
        safetensors.torch.save_file(state, path)
    average_files(setup, paths, weights)
    results = [safetensors.torch.load_file(path) for path in paths]
    for state, result in zip(states, results, strict=True):
        random_model(0).load_state_dict(result)
        for name, tensor in state.items():
            if not tensor.is_floating_point():
                expect(torch.equal(result[name], tensor), f"{name} changed")
                continue
            stacked = torch.stack([each[name].double() for each in states], dim=-1)
            shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
            bound = 2 * torch.finfo(tensor.dtype).eps * stacked.abs().max()
            error = (result[name].double() - stacked @ shares).abs().max()
            expect(bool(error <= bound), f"{name} is {error} from the mean")
            expect(torch.equal(result[name], results[0][name]), f"{name} differs between peers")


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(sys.argv[1], sys.argv[2], Path(folder))
        for check in (
            check_torch_dtypes,
            check_numpy_dtypes,
            check_padding,
            check_packed_dtypes,
            check_shards,
            check_refusals,
            check_averaged_models,
        ):
            check(setup)
            print(f"ok   {check.__name__.removeprefix('check_')}", flush=True)


if __name__ == "__main__":
    main()

"""Checks the ONNX and PyTorch frontends on real models, and prints their time and memory.

python benchmarks/front_doors.py minilm          or minilm_int8 or piper; needs huggingface_hub
python benchmarks/front_doors.py lengths         both MiniLMs' latency over ONNX Runtime's
python benchmarks/front_doors.py whisper         or detr; needs transformers, timm and onnxscript
python benchmarks/front_doors.py refusal         the cost of rejecting a 300 MB file
python benchmarks/front_doors.py resnet          needs transformers and the torch extra
python benchmarks/front_doors.py twins DIR       export.py's models, from ONNX and from MLIR
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import memplan
from memplan.frontend import load

MAX_TOKENS = 256


def format_resource_usage() -> str:
    """Returns the CPU time and peak memory so far of this process and its importer child."""
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    return f"{seconds:.1f} s of CPU, at most {sum(usage.ru_maxrss for usage in usages) >> 10} MiB"


def compare_with_onnxruntime(path, calls, **options) -> None:
    """Compiles `path`, and prints its error against ONNX Runtime for the inputs in `calls`.

    For scale, it also prints the difference between ONNX Runtime's optimized and unoptimized
    results.
    """
    import onnxruntime

    start = time.process_time()
    model = memplan.compile(path, cache=False, **options)
    seconds, unplanned = (
        time.process_time() - start,
        [buffer.name for buffer in model.plan.unplanned],
    )
    print(f"compiled in {seconds:.1f} s; arena {model.arena_bytes}; unplanned {unplanned}")
    unoptimized = onnxruntime.SessionOptions()
    unoptimized.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = [
        onnxruntime.InferenceSession(path, session_options)
        for session_options in (None, unoptimized)
    ]
    for inputs in calls:
        feeds = {argument.name: x for argument, x in zip(sessions[0].get_inputs(), inputs)}
        outputs = model(*inputs)
        results = outputs if isinstance(outputs, tuple) else [outputs]
        for actual, expected, unoptimized_result in zip(
            results, *(session.run(None, feeds) for session in sessions)
        ):
            errors = (
                f"{abs(result - expected).max():.1e}" for result in (actual, unoptimized_result)
            )
            print(
                f"{actual.shape}, up to {abs(expected).max():.2g}: off by",
                ", itself by ".join(errors),
            )


def check_minilm(file: str = "model.onnx") -> None:
    from huggingface_hub import hf_hub_download

    random, calls = np.random.default_rng(0), []
    for shape in (1, 1), (1, 7), (2, 33), (1, 128), (2, MAX_TOKENS):
        mask = np.broadcast_to(np.arange(shape[1]) <= shape[1] * 0.8, shape).astype(np.int64)
        calls.append([random.integers(1000, 30000, shape), mask, np.zeros(shape, np.int64)])
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    compare_with_onnxruntime(
        path, calls, max_shapes={"batch_size": 2, "sequence_length": MAX_TOKENS}
    )


def check_minilm_int8() -> None:
    check_minilm("model_quantized.onnx")


def compare_latency_by_length() -> None:
    """Prints MiniLM's latency relative to ONNX Runtime's at several sequence lengths."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from models import measure_latencies, print_header, print_row

    token_counts, options = (1, 7, 33, 64, 128, 250, MAX_TOKENS), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    print_header("File", "Arena", *token_counts)
    for file in "model.onnx", "model_quantized.onnx":
        path, ratios = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), []
        model = memplan.compile(path, max_shapes={"batch_size": 1, "sequence_length": MAX_TOKENS})
        session = onnxruntime.InferenceSession(path, options)
        for token_count in token_counts:
            inputs = [
                np.arange(1000, 1000 + token_count)[None],
                *(np.full((1, token_count), n) for n in (1, 0)),
            ]
            feeds = {argument.name: x for argument, x in zip(session.get_inputs(), inputs)}
            latency, peer_latency = measure_latencies(
                partial(model, *inputs), partial(session.run, None, feeds)
            )
            ratios.append(f"{latency / peer_latency:.2f}")
        print_row(file, f"{model.arena_bytes:,}", *ratios)


def check_piper() -> None:
    from huggingface_hub import hf_hub_download

    random, no_noise = np.random.default_rng(0), np.float32([0, 1, 0])
    calls = [[random.integers(1, 60, (1, n)), np.array([n]), no_noise] for n in (3, 40, 120)]
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    compare_with_onnxruntime(hf_hub_download("rhasspy/piper-voices", file), calls)


def check_onnx_export(network, shape) -> None:
    """Exports `network` to ONNX for an input of `shape`, and compares it with ONNX Runtime."""
    import torch

    torch.manual_seed(0)
    x = torch.randn(shape)
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(network.eval(), (x,), path := f"{directory}/model.onnx", verbose=False)
        compare_with_onnxruntime(path, [[x.numpy()]])


def check_whisper() -> None:
    from transformers import WhisperModel

    check_onnx_export(WhisperModel.from_pretrained("openai/whisper-tiny").encoder, (1, 80, 3000))


def check_detr() -> None:
    from transformers import DetrForObjectDetection

    check_onnx_export(
        DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"), (1, 3, 480, 640)
    )


def measure_rejection() -> None:
    """Prints the time and peak memory taken to reject a 300 MB model with unknown operators."""
    from onnx import TensorProto, helper, numpy_helper, save

    weights = [numpy_helper.from_array(np.ones((1000, 2500), "f"), f"w{n}") for n in range(30)]
    nodes = [helper.make_node("Frob", [w.name], [f"{w.name}y"], domain="acme") for w in weights]
    output = helper.make_tensor_value_info("w0y", TensorProto.FLOAT, None)
    probe = (
        "import sys, memplan\n"
        "try: memplan.compile(sys.argv[1])\n"
        "except memplan.MemplanError as error: print(error)\n"
        "print(*(line for line in open('/proc/self/status') if 'VmHWM' in line), end='')"
    )
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        save(helper.make_model(helper.make_graph(nodes, "large", [], [output], weights)), file.name)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", probe, file.name], check=True)
        print(f"{time.perf_counter() - start:.2f} s, with the start of Python")


def check_resnet() -> None:
    """Compiles a trained ResNet-50 from PyTorch, and prints the top five logits of both."""
    import torch
    from transformers import AutoModelForImageClassification

    net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.manual_seed(0)
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 14, 14), 224, mode="bicubic")
    model = memplan.compile(torch.export.export(net, (image,)), cache=False)
    print(f"exported and compiled in {format_resource_usage()}; arena {model.arena_bytes:,} bytes")
    for name, logits in ("PyTorch", net(image).logits.detach()), ("memplan", model(image.numpy())):
        top_classes = np.argsort(-np.asarray(logits[0]))[:5]
        print(name, [f"{index}: {logits[0, index]:.4f}" for index in top_classes])


def compare_onnx_with_mlir(directory: str) -> None:
    """Prints the arena sizes of each model in `directory` when compiled from MLIR and from ONNX."""
    print(f"{'model':12} {'MLIR arena':>12} {'ONNX arena':>12} {'ratio':>6} {'error':>10} reading")
    for path in sorted(Path(directory).glob("*.onnx")):
        arrays = np.load(path.with_suffix(".npz"))
        inputs, weights = ([arrays[k] for k in arrays if k.startswith(p)] for p in ("in", "w"))
        params = dict(enumerate(weights, len(inputs)))
        reference = memplan.compile(
            path.with_suffix(".mlir"), params=params, cache=False
        ).arena_bytes
        model = memplan.compile(path, cache=False)
        start = time.perf_counter()
        load(path)
        seconds = f"{time.perf_counter() - start:.2f} s"
        error, arena = abs(model(*inputs) - arrays["out0"]).max(), model.arena_bytes
        print(
            f"{path.stem:12} {reference:12,} {arena:12,} {arena / reference:6.2f} {error:10.1e}",
            seconds,
        )


if __name__ == "__main__":
    checks = {
        "minilm": check_minilm,
        "minilm_int8": check_minilm_int8,
        "lengths": compare_latency_by_length,
        "piper": check_piper,
        "whisper": check_whisper,
        "detr": check_detr,
        "refusal": measure_rejection,
        "resnet": check_resnet,
        "twins": compare_onnx_with_mlir,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    checks[sys.argv[1]](*sys.argv[2:])

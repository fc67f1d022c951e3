"""Compiling, with no GPU, exactly what a call would launch."""

import contextlib
import dataclasses
import functools
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_map_only
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

import mmops
from mmops._core.select import plan_route
from mmops.bench.workload import Setup, find_workloads
from mmops.testing import Make, temporary_backend
from mmops.testing.sample import inputs_of
from tests.cuda.kernels import kernel_of, triton_ops

ARCHITECTURES = (90, 80)


@dataclasses.dataclass(frozen=True)
class Variant:
    """One specialisation of a kernel: what Triton would compile for a launch."""

    function: triton.JITFunction
    key: str
    details: dict = dataclasses.field(compare=False, repr=False)

    def __str__(self):
        names = self.function.arg_names
        constants = {names[path[0]]: value for path, value in self.details["constants"].items()}
        return f"{self.function.__name__} for {' '.join(self.pointer_types)} with {constants}"

    @property
    def pointer_types(self):
        return tuple(each for each in self.details["signature"].values() if "*" in each)

    @property
    def precision(self):
        """The float types other than float32, which nearly every kernel has for its sums."""
        return frozenset(self.pointer_types) & {"*fp16", "*bf16", "*fp64"}

    @property
    def switches(self):
        """The constants that choose between paths of the code, unlike those that size it."""
        return tuple(str(each) for each in self.details["constants"].values() if type(each) is not int)

    def _source_and_options(self):
        details = self.details
        source = ASTSource(self.function, details["signature"], details["constants"], details["configs"][0])
        names = ("num_warps", "num_stages", "enable_fp_fusion", "maxnreg")
        return source, {name: getattr(details["specialization_data"], name) for name in names}

    def check_types(self):
        """Run the compiler's front end alone, which is quick and finds what the interpreter forgives."""
        source, options = self._source_and_options()
        target, context = GPUTarget("cuda", ARCHITECTURES[0], 32), ir.context()
        backend = make_backend(target)
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        code = backend.get_codegen_implementation(options)
        assert source.make_ir(target, options, code, backend.get_module_map(), context).verify()

    def compile(self, architecture):
        """Return the compiled kernel. Its `asm` holds "ttgir" and "ptx", among others."""
        source, options = self._source_and_options()
        return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


def resources(compiled):
    """Return a thread's use of "REG", "STACK" and "LOCAL". A spilled register is put on the stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report.decode())}


class _NoDriver:
    def get_current_device(self):
        return "none"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURES[0], 32)


@contextlib.contextmanager
def recorded_launches():
    """Yield a list that gets the `Variant` of each launch. No kernel runs, and nothing is compiled."""
    variants = []

    def record(*, key, fn, compile, **_):
        variants.append(Variant(fn.jit_function, str(key), compile))
        return True

    with (
        mock.patch.object(triton.runtime.driver, "_active", _NoDriver()),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", record),
        # This hands the hook the launch's options. As JSON, Triton 3.6 fails on a step that is an argument.
        mock.patch.object(triton.runtime.jit, "serialize_specialization_data", lambda *parts: parts[4]),
    ):
        yield variants


def variants_of_call(op, args):
    """Return what the kernel and each of its backwards launch for normalised arguments.

    They get meta tensors, so reading a value, which would stall a GPU's stream, raises. Only an op whose
    result has a size that depends on the data is exempt; there the tensors that a kernel would write
    stay as they were made.
    """
    kernel = kernel_of(op)
    backend = mmops.Backend("stand-in", None)
    backend._kernels[op.name] = kernel
    dtypes = tuple(None if each is None else each.dtype for each in args[: len(op.tensors)])
    route = plan_route(op, backend, "cpu", dtypes, True)
    if isinstance(route, str) or op.is_trivial(args) or (kernel.unsupported and kernel.unsupported(*args)):
        return []
    if all(None not in shape for shape in op.shapes(args)):
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
    with torch.no_grad(), recorded_launches() as variants:
        args = route.convert(args)
        results = kernel.function(*args)
        for backward in kernel.backwards:
            needed = tuple(args[at] is not None for at in op.differentiable)
            upstream = torch.empty_like(results if op.single_output else results[0])
            backward.function(
                route.fit(upstream, upstream.dtype, True),
                *args,
                **({"needs_grad": needed} if backward.takes_needs_grad else {}),
            )
    return variants


class _Reached(BaseException):
    pass


@functools.cache
def _benchmarked_calls():
    """Return the arguments with which the benchmarks reach each op, by the op's name."""
    calls = {name: [] for name in triton_ops()}
    recorder = mmops.Backend("recorder", "cpu")

    def record(op, *args):
        moves = all(None not in shape for shape in op.shapes(args))
        calls[op.name].append(tree_map_only(torch.Tensor, lambda t: t.to("meta") if moves else t, args))
        raise _Reached

    for op in triton_ops().values():
        recorder.kernel(op.name, memory_format=torch.preserve_format)(functools.partial(record, op))
    with temporary_backend(recorder), mmops.use_backend("recorder"), torch.no_grad():
        for workload in find_workloads((), "cuda"):
            with contextlib.suppress(_Reached, mmops.NoKernelError):
                workload.build(Setup(torch.device("cpu"))).ours()
    return calls


@functools.cache
def main_variants(name):
    """Return what an op launches at the sizes of its benchmarks, in each dtype."""
    op, variants = triton_ops()[name], []
    for dtype in inputs_of(name).dtypes:
        for args in _benchmarked_calls()[name]:
            cast = [
                each.to(dtype)
                if each is not None
                and (spec.role == "feature" or (spec.role == "coordinate" and dtype == torch.float64))
                else each
                for spec, each in zip(op.tensors, args, strict=False)
            ]
            variants += variants_of_call(op, (*cast, *args[len(cast) :]))
    return list(dict.fromkeys(variants))


@functools.cache
def sample_variants(name):
    """Return what an op launches for its samples, in each dtype."""
    op, variants = triton_ops()[name], []
    for dtype in inputs_of(name).dtypes:
        for sample in inputs_of(name).build_samples(Make("cpu", dtype)).values():
            try:
                args = op.normalise(*sample.args, **sample.kwargs)
            except ValueError:  # It is answered without a kernel.
                continue
            variants += variants_of_call(op, args)
    return list(dict.fromkeys(variants))

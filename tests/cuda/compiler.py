"""Finding what a call launches, and compiling it with no GPU."""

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
from triton.backends.nvidia.compiler import CUDABackend

import mmops
from mmops._core import run, select
from mmops.backends.cuda._runtime.launch import Launcher
from mmops.bench.stand_in import IdleDriver, standing_in
from mmops.bench.workload import Setup, find_workloads
from mmops.testing import Make, temporary_backend
from mmops.testing.sample import inputs_of
from tests.cuda.device import cuda_device, deterministic
from tests.cuda.emulator import stopping_at_ptx
from tests.cuda.kernels import kernel_of, triton_ops

ARCHITECTURES = (90, 80)
_assemble = CUDABackend.make_cubin


@dataclasses.dataclass(frozen=True)
class Variant:
    """One specialisation of a kernel: what Triton would compile for a launch."""

    launcher: Launcher
    specialisation: tuple  # For each parameter, its type and its constant value or alignment.
    keywords: tuple
    launch: tuple = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, launcher, args, options):
        bind = launcher.jitted.device_caches[triton.runtime.driver.active.get_current_device()][-1]
        _, specialisation, keywords = bind(*args, **options)
        return cls(launcher, tuple(specialisation), tuple(keywords.items()), (args, options))

    def __str__(self):
        return f"{self.function.__name__} for {' '.join(self.pointer_types)} with {self.constants}"

    @property
    def function(self):
        return self.launcher.jitted

    @property
    def constants(self):
        named = zip(self.function.arg_names, self.specialisation, strict=True)
        return {name: value for name, (kind, value) in named if kind == "constexpr"}

    @property
    def pointer_types(self):
        return tuple(kind for kind, _ in self.specialisation if "*" in kind)

    @property
    def precision(self):
        """The float types other than float32, which nearly every kernel has for its sums."""
        return frozenset(self.pointer_types) & {"*fp16", "*bf16", "*fp64"}

    @property
    def switches(self):
        """The constants that choose between paths of the code, unlike those that size it."""
        return tuple(str(each) for each in self.constants.values() if type(each) is not int)

    def compile(self, architecture):
        """Return the compiled kernel. Its `asm` holds "ttgir" and "ptx", among others."""
        with standing_in(IdleDriver(architecture)), stopping_at_ptx():
            return self.launcher.compile(*self.launch)


def resources(compiled):
    """Assemble the PTX, and return a thread's "REG", "STACK" and "LOCAL". A spill goes to the stack."""
    target = compiled.metadata.target
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(_assemble(CUDABackend(target), compiled.asm["ptx"], {}, compiled.metadata, target.arch))
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", report.decode())}


@contextlib.contextmanager
def _recorded_launches(executed):
    variants, launch = [], Launcher._launch

    def record(launcher, programs, *args, **options):
        variants.append(Variant.of(launcher, args, options))
        if executed:
            launch(launcher, programs, *args, **options)

    with mock.patch.object(Launcher, "_launch", record):
        yield variants


def _to(device, args):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device), args)


def _call_with_backwards(op, args):
    if op.is_trivial(args) or select.choose(op, args, "cuda")[0] is None:
        return
    with torch.no_grad():
        returned, route = run.forward(op, args, "cuda")
        results = [returned] if op.single_output else returned
        upstream = [torch.ones_like(results[at]) for at in op.differentiable_results]
        saved = [results[at] for at in op.saved_results]
        needed = [args[at] is not None for at in op.differentiable]
        for is_exact in {each.deterministic for each in route.kernel.backwards}:
            with deterministic(is_exact):
                run.backward(op, upstream, args, saved, needed, route)


def _reads_from_device(op, args):
    sizes = [size for shape in op.shapes(args) for size in shape]
    return op.waits_for_host or kernel_of(op).device == "cpu" or not all(type(each) is int for each in sizes)


def variants_of_call(op, args):
    """Return what the kernel and each of its backwards launch for normalised arguments. None is run.

    They get meta tensors, so reading a value, which would stall a GPU's stream, raises. An op that says
    that it waits is exempt; there the tensors that a kernel would write stay as they were made.
    """
    device = "cpu" if _reads_from_device(op, args) else "meta"
    with standing_in(IdleDriver(), device), _recorded_launches(executed=False) as variants:
        _call_with_backwards(op, _to(device, args))
    return variants


def _variants_of_run(op, args):
    """The same for an op whose later launches depend on what the earlier ones wrote."""
    with cuda_device() as device, _recorded_launches(executed=True) as variants:
        _call_with_backwards(op, _to(device, args))
    return variants


class _Reached(BaseException):
    pass


@functools.cache
def _benchmarked_calls():
    """Return the arguments with which the benchmarks reach each op, by the op's name."""
    calls = {name: [] for name in triton_ops()}
    recorder = mmops.Backend("recorder", "cpu")

    def record(op, *args):
        if not _reads_from_device(op, args):
            calls[op.name].append(_to("meta", args))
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
    """Return what an op launches at the sizes of its benchmarks, in each dtype, unless it waits."""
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
            if not sample.host_raises:
                variants += (_variants_of_run if _reads_from_device(op, args) else variants_of_call)(op, args)
    return list(dict.fromkeys(variants))

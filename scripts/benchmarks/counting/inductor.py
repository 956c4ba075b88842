"""A torch.compile back end that fuses a graph as Inductor would for an H100, and counts it in place of running it.

It rests on Inductor's internals, and so on the version of torch that scripts/setup installs.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, ir, lowering, scheduler, utils
from torch._inductor.codegen import common
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.debug import DebugContext
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from scripts.benchmarks.counting.tally import PRODUCTS, Counting, TorchInternal
from zipssl.models.zipformer.compiled import rules

_H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)
_RULE_OPERATORS: dict[object, Callable[..., object]] = {
    torch.ops.zipssl.adjust_.default: rules.adjust_,
    torch.ops.zipssl.balancer_line.default: rules.balancer_line,
}
_SYMPY_FUNCTIONS = {"FloorDiv": lambda a, b: a // b, "Min": min, "Max": max}


@contextmanager
def compiling_to_counts(counting: Counting) -> Iterator[None]:
    def backend(graph: torch.fx.GraphModule, inputs: Sequence[TorchInternal], options: dict[str, object]) -> object:
        counting.tally.compilations += 1
        options = options | {"force_disable_caches": True}
        counted: TorchInternal = partial(_Counted, counting)
        return compile_fx.compile_fx(graph, inputs, counted, options)

    compile_really = torch.compile
    logging.getLogger("torch._inductor.template_heuristics.registry").disabled = True  # it warns about this device
    common.init_backend_registration()
    common.register_backend_for_device("meta", TritonScheduling, PythonWrapperCodegen)
    with ExitStack() as stack:
        stack.enter_context(
            patch.object(torch, "compile", lambda f, **more: compile_really(f, backend=backend, **more))
        )
        utils.get_gpu_type()  # cached now, since after the next patch it would look for `torch.meta`
        stack.enter_context(patch.object(utils, "GPU_TYPES", [*utils.GPU_TYPES, "meta"]))
        stack.enter_context(patch.object(DeviceProperties, "create", lambda _: _H100))
        stack.enter_context(patch.object(scheduler.Scheduler, "create_backend", lambda own, _: TritonScheduling(own)))
        # Among other things, this pass would replace all that is computed on the meta device with empty tensors.
        stack.enter_context(patch.object(joint_graph, "remove_no_ops", lambda *_: None))
        stack.enter_context(patch.object(lowering, "unsupported_input_tensor", lambda *_: False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield


class _Counted:
    """Stands in for a compiled graph. The regularisers' operators are really called, as they launch kernels too."""

    def __init__(
        self, counting: Counting, module: TorchInternal, inputs: Sequence[TorchInternal], **options: object
    ) -> None:
        self._counting, self._module = counting, module
        self._boxed_call = True  # AOTAutograd then passes the arguments as one list
        with _disable_current_modes():
            kernels, products = _schedule(module, inputs, bool(options.get("is_backward")))
        self._inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._calls = [node for node in module.graph.nodes if node.target in _RULE_OPERATORS]
        self._places = {node: index for index, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._kinds = [(kind, count) for kind, count, _ in kernels]
        self._bytes, self._sides = _evaluator([size for _, _, size in kernels]), _evaluator(products)
        self._layouts: dict[torch.fx.Node, Callable[[dict[str, int]], TorchInternal]] = {}

    def __call__(self, arguments: list[TorchInternal]) -> list[object]:
        sizes: dict[str, int] = {}
        for traced, real in zip(self._inputs, arguments, strict=True):
            is_tensor = isinstance(traced, torch.Tensor)
            pairs = (
                zip((*traced.shape, *traced.stride()), (*real.shape, *real.stride()), strict=True)
                if is_tensor
                else [(traced, real)]
            )
            sizes |= {str(_expression(symbol)): size for symbol, size in pairs if isinstance(symbol, torch.SymInt)}
        tally = self._counting.tally
        for (kind, count), num_bytes in zip(self._kinds, self._bytes(sizes), strict=True):
            tally.add(kind, count, int(num_bytes))
        for sides in self._sides(sizes):
            tally.add_product(sides)

        def value(node: object) -> object:
            if not isinstance(node, torch.fx.Node):
                return node
            if node in self._places:
                return arguments[self._places[node]]
            traced = node.meta["val"]
            is_tensor = isinstance(traced, torch.Tensor)
            if node not in self._layouts:
                layout = [list(traced.shape), list(traced.stride()), traced.storage_offset()] if is_tensor else traced
                self._layouts[node] = _evaluator(tree_map(_expression, layout))
            if not is_tensor:
                return self._layouts[node](sizes)
            shape, strides, offset = self._layouts[node](sizes)
            span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            return torch.empty(span, dtype=traced.dtype, device="meta").as_strided(shape, strides, offset).data

        for call in self._calls:
            # Called as an operator, it would bypass the counting and run its fake version for the meta device.
            _RULE_OPERATORS[call.target](
                *map(value, call.args), **{name: value(each) for name, each in call.kwargs.items()}
            )
        with _disable_current_modes():
            return [value(node) for node in self._module.graph.output_node().args[0]]


def _schedule(
    module: torch.fx.GraphModule, inputs: Sequence[TorchInternal], is_backward: bool
) -> tuple[list[TorchInternal], list[TorchInternal]]:
    """Each kernel's kind, launches and bytes, and each matrix product's sides, in terms of the sizes that vary."""
    fake_mode: TorchInternal = detect_fake_mode(inputs)
    with V.set_fake_mode(fake_mode), DebugContext():
        compile_fx.view_to_reshape(module)
        with torch.no_grad():
            compile_fx.fake_tensor_prop(module, inputs)
        compile_fx.record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module)
        graph = GraphLowering(module, inputs, fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            graph.wrapper_code = PythonWrapperCodegen.__new__(PythonWrapperCodegen)
            kernels, products = [], []
            for node in scheduler.Scheduler(graph.operations).nodes:
                if isinstance(node, scheduler.NopKernelSchedulerNode):
                    continue
                if not isinstance(node, scheduler.ExternKernelSchedulerNode):
                    kind = "fused reduction" if node.is_reduction() else "fused elementwise"
                    kernels.append((kind, 1, _fused_bytes(node)))
                    continue
                extern: TorchInternal = node.node
                is_result = isinstance(extern, ir.MultiOutput)  # one of an operator's several, each a kernel
                operator = (extern.inputs[0] if is_result else extern).op_overload
                name = operator.overloadpacket.__name__
                if is_result and operator not in _RULE_OPERATORS:
                    kernels.append((name, 1, _bytes(extern)))
                elif operator not in _RULE_OPERATORS:
                    has_result = isinstance(extern.layout, ir.Layout)
                    operands = {operand.get_name(): operand for operand in [*extern.inputs, *[extern] * has_result]}
                    kernels.append((name, int(has_result), sum(map(_bytes, operands.values()))))
                    if name in PRODUCTS:
                        products.append([*extern.inputs[-2].get_size()[-2:], extern.inputs[-1].get_size()[-1]])
    # Sizes that were found to be equal go by one name from then on.
    return tree_map(
        lambda size: fake_mode.shape_env.replace(size) if isinstance(size, sympy.Expr) else size, (kernels, products)
    )


def _bytes(operand: TorchInternal) -> sympy.Expr:
    return sympy.prod(operand.get_size()) * operand.get_dtype().itemsize


def _fused_bytes(node: TorchInternal) -> sympy.Expr:
    """Each buffer is read at most once, and one that only this kernel uses stays in registers."""
    own = {part.get_name() for part in node.get_nodes()}
    written = {dependency.name for dependency in node.read_writes.writes}
    kept = {
        name
        for name in written
        if name in V.graph.mutated_buffers
        or node.scheduler.name_to_buf[name].get_mutations()
        or any(user.node.get_name() not in own for user in node.scheduler.name_to_buf[name].users if not user.is_weak)
    }
    reads = [each for each in node.read_writes.reads if each.name not in written]
    total = sympy.Integer(0)
    for dependencies in (reads, [each for each in node.read_writes.writes if each.name in kept]):
        touched = defaultdict(list)
        for dependency in dependencies:
            if isinstance(dependency, MemoryDep):
                touched[node.scheduler.mutation_real_name.get(dependency.name, dependency.name)].append(
                    dependency.get_numel()
                )
        for name, counts in touched.items():
            total += _Least(sum(counts), V.graph.get_numel(name)) * V.graph.get_dtype(name).itemsize
    return total


_Least = sympy.Function("Min")  # sympy's own would spend seconds trying to order its arguments


def _expression(size: object) -> object:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _evaluator(expressions: object) -> Callable[[dict[str, int]], TorchInternal]:
    code = compile(str(expressions), "sizes", "eval")
    return lambda sizes: eval(code, _SYMPY_FUNCTIONS, sizes)

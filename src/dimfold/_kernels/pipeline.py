"""Numba's compiler, less the passes that kernels have no use for."""

from typing import Any

from numba.core import compiler, typed_passes, untyped_passes

OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
# Kernels have no closures and no array expressions. Legalising inserts deletions, which only serve to count references.
_NEEDLESS_PASSES = (untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites, typed_passes.IRLegalization)


class KernelCompiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [(step, name) for step, name in pipeline.passes if step not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]

"""lleaves on today's llvmlite, which has dropped the legacy pass manager that lleaves calls.

The same pipeline runs in its place: level 3, with inlining.
"""

from pathlib import Path
from unittest import mock

import lleaves
import llvmlite.binding as llvm


class _Passes:
    def run(self, module: llvm.ModuleRef) -> None:
        llvm.initialize_native_target()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
        builder.getModulePassManager().run(module, builder)


def compiled(model_file: Path) -> lleaves.Model:
    """For raw scores in float32. The machine code is kept beside the file."""
    model = lleaves.Model(str(model_file))
    legacy = {"initialize": mock.Mock(), "PassManagerBuilder": mock.Mock()}
    with mock.patch.multiple(llvm, create=True, ModulePassManager=_Passes, **legacy):
        model.compile(cache=str(model_file.with_suffix(".o")), raw_score=True, use_fp64=False)
    return model

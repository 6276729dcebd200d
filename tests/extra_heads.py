"""A MAX build for tests. It has a module of its own, since the compiler's process must be able to import it."""

from dataclasses import replace

from tenfold.backends.max.compiler.model_builds import TrainingBuild


class ExtraHeadsBuild(TrainingBuild):
    """The training build, with its head again on our matmul and in FP8, which covers both without further builds."""

    work = "train-with-extra-heads"

    def graphs(self, device, scratch):
        from tenfold.backends.max.compiler.lowering import add_graph

        module, package = super().graphs(device, scratch)
        for build in (replace(self, matmul="mojo"), replace(self, precision="fp8")):
            (head,) = (program for program in build.programs() if program.name == "head")
            name = f"head_{build.matmul}_{build.precision}"
            add_graph(module, replace(head, name=name), device, build.matmul, self.host_inputs)
        return module, package

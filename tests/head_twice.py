"""A MAX build for tests. It has a module of its own, since the compiler's process must be able to import it."""

from dataclasses import replace

from tenfold.backends.max.compiler.model_builds import TrainingBuild


class HeadTwiceBuild(TrainingBuild):
    """The training build, with its head once more on our matmul, which covers that without a second build."""

    work = "train-with-two-heads"

    def graphs(self, device, scratch):
        from tenfold.backends.max.compiler.lowering import add_graph

        module, package = super().graphs(device, scratch)
        (head,) = (program for program in self.programs() if program.name == "head")
        add_graph(module, replace(head, name="ours"), device, "mojo", self.host_inputs)
        return module, package

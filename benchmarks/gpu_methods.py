"""A whole `average_` step on a GPU: the GPU's milliseconds, that in copies, and the wall clock's.

python -m benchmarks.gpu_methods [case ...] [--methods NAME ...]
"""

import functools
import gc
from collections.abc import Callable

import gradcomp
from benchmarks import shapes
from benchmarks.codec import WITH_GPU_KERNELS
from benchmarks.gpu_timing import Timer, parser, table
from gradcomp.protocol import Context, Exchange, Route
from gradcomp.transports import Lone

CASES = {
    "1K": [(32, 32)],
    "1M": [(1024, 1024)],
    "resnet50": shapes.resnet50(),
    "gpt2": shapes.gpt2(),
    "1B": [(32768, 32768)],
}


def time_step(timer: Timer, make: Callable[[], gradcomp.Method]) -> tuple[float, float]:
    """The GPU's seconds, and the wall clock's."""
    method = make()
    wall = timer.wall(functools.partial(gradcomp.average_, timer.gradients, method, Lone()))
    method.streams.clear()

    @functools.cache
    def marked(route: Route) -> Route:
        def exchange(context: Context) -> Exchange:
            yield from route(context)
            timer.mark_end()

        return exchange

    method = make()
    route = method.route
    method.route = lambda slot: marked(route(slot))
    return timer.gpu(functools.partial(gradcomp.average_, timer.gradients, method, Lone())), wall


def main() -> None:
    options = parser(__doc__)
    options.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    options.add_argument("--methods", nargs="+", default=[""], help="the starts of their names")
    options.add_argument("--bucket-bytes", type=int)
    arguments = options.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        options.error(f"no such case: {', '.join(unknown)}")
    cases = arguments.cases or list(CASES)[: None if arguments.device.type == "cuda" else 2]

    with table("GPU ms, copies, wall ms", *cases) as rows:
        for case in cases:
            timer = Timer(CASES[case], arguments.device)
            settings = {"bucket_bytes": arguments.bucket_bytes} | (
                {"min_numel": 0} if case == "1K" else {}
            )
            copy = timer.copy()
            rows["A copy"].append(f"{copy * 1e3:.3f}")
            for name, make in WITH_GPU_KERNELS.items():
                if name.startswith(tuple(arguments.methods)):
                    gpu, wall = time_step(timer, functools.partial(make, **settings))
                    rows[name].append(f"{gpu * 1e3:.3f}, {gpu / copy:.1f}, {wall * 1e3:.2f}")
                    gc.collect()  # a method and its engine refer to each other


if __name__ == "__main__":
    main()

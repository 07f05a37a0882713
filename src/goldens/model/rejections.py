"""The reasons why a call that was tried in a dry run cannot become a case.

``generate`` tries many candidate calls on the CPU. One of these phrases is the ``kind`` of each rejection, and
summaries count rejections by kind. The recorder's own reasons, such as "random", are also used as kinds.
"""

RAISES_ON_CPU = "raises on the CPU"
TOO_LARGE = "too large"
OVERLAPS = "writes shared memory"  # it writes an input whose elements share memory
CRASHES = "kills the CPU kernel"  # it crashes the worker process
TOO_SLOW = "too slow"
UNRECORDABLE = "cannot be recorded"
UNDEFINED = "undefined"  # PyTorch does not define its result
UNINFORMATIVE = "uninformative"  # its golden would pass wrong results
DEPENDS_ON_LAYOUT = "the CPU's result depends on the layout"
OVERREADS = "the CPU reads past its input"
BREAKS_CONTRACT = "outside its contract"
NEEDS_CONTRACT = "not safe without a contract"
CPU_FAILS = "the CPU fails its golden"  # the CPU's own result is outside the budget
KERNELS_DIFFER = "torch's CPU kernels disagree"  # the plain kernels raise, or give another result

ANY_EXCEPTION = "Exception"  # the `raises` of a generated call that must be refused; torch documents no class
NEED_WORKER_RESTART = (CRASHES, TOO_SLOW)  # after these, the worker process must be restarted

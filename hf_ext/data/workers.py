"""A function mapped over chunks in forked processes or over a run's ranks, in order and in bounded memory."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist

from hf_ext.system.errors import RunError
from hf_ext.system.ranks import gather

WORTH_A_FORK = 4  # chunks
MOST_PROCESSES = 8  # One reader cannot feed more.


def default_processes() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_PROCESSES)


def map_chunks(function: Callable[[Any], Any], chunks: Iterable[Any], processes: int) -> Iterator[Any]:
    chunks = iter(chunks)
    # The first chunk runs here, so that every worker inherits what the function works out once.
    yield from map(function, islice(chunks, 1))
    ahead = list(islice(chunks, WORTH_A_FORK if processes > 1 else 0))
    if len(ahead) < WORTH_A_FORK:
        yield from map(function, chain(ahead, chunks))
        return
    with _forked(function, processes) as call, ThreadPoolExecutor(processes) as pool:
        pending: deque[Future[Any]] = deque()
        for chunk in chain(ahead, chunks):
            pending.append(pool.submit(call, chunk))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_over_ranks(function: Callable[[Any], Any], chunks: Iterable[Any], processes: int) -> Iterator[Any]:
    """The ranks take the chunks in turn, and each gets every result. All of them must draw on this in step."""
    if not dist.is_initialized():
        yield from map_chunks(function, chunks, processes)
        return
    ranks = dist.get_world_size()
    own = map_chunks(function, islice(chunks, dist.get_rank(), None, ranks), processes)
    while True:
        try:
            mine = next(own, None)
        except RunError as error:  # Raised here alone, it would leave the others waiting.
            mine = error
        results = gather(mine)
        for result in results:
            if isinstance(result, RunError):
                raise result
        if not any(results):
            return
        yield from filter(None, results)


@contextmanager
def _forked(function: Callable[[Any], Any], processes: int) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that has an idle worker make the call.

    Each has a pipe of its own. ProcessPoolExecutor's share one, and it hangs if a worker dies in mid-answer.
    """
    context, workers = multiprocessing.get_context("fork"), []
    idle: SimpleQueue[Any] = SimpleQueue()

    def call(chunk: Any) -> Any:
        pipe = idle.get()
        try:
            pipe.send(chunk)
            result = pipe.recv()
        except (EOFError, OSError):
            raise RunError(
                "A tokenizing process was killed, most likely for lack of memory. Run again with a lower "
                "dataset_num_proc; 1 starts no process."
            ) from None
        finally:
            idle.put(pipe)
        if isinstance(result, Exception):
            raise result
        return result

    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(function, theirs), daemon=True)
            worker.start()
            workers.append(worker)
            theirs.close()
            idle.put(ours)
        yield call
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _work(function: Callable[[Any], Any], pipe: Any) -> None:
    gc.freeze()  # A collection would walk, and so copy, all of the parent's objects.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's threads do not exist here.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    while True:
        chunk = pipe.recv()
        try:
            result = function(chunk)
        except Exception as error:
            if not isinstance(error, RunError):
                error.add_note(traceback.format_exc())
            result = error
        pipe.send(result)


def _leave_with_parent() -> None:
    """An orphan would wait for work for ever, and keep the cache's lock, which it inherited."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)

"""Two real ranks that stay alive and run functions on request, since starting them costs more than most tests."""

import gc
import multiprocessing
import os
import pickle
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest.mock import patch

from stoker.runner.launch import local_environment

PATIENCE_SECONDS, SECONDS_AFTER_A_FAILURE = 300, 5

_ON_ONE_CORE = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]


class Pair:
    def __init__(self, size=2, **variables):
        self.size, self.variables = size, variables
        self.processes, self.pipes = [], []

    def __call__(self, function, *arguments, **keywords):
        """Each rank's result of `function`, which must be importable. An error on any rank fails the test."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments, keywords))
        answers, deadline = {}, time.monotonic() + PATIENCE_SECONDS
        while waiting := [pipe for pipe in self.pipes if pipe not in answers]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                answers |= dict.fromkeys(waiting, (None, "gave no answer"))
            for pipe in ready:
                answers[pipe] = _receive(pipe)
                if answers[pipe][1]:
                    deadline = time.monotonic() + SECONDS_AFTER_A_FAILURE
        results, errors = zip(*(answers[pipe] for pipe in self.pipes), strict=True)
        if any(errors):
            self.close()  # The ranks may be out of step.
            raise AssertionError("\n".join(f"rank {rank}: {error}" for rank, error in enumerate(errors)))
        return list(results)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context = _forking_context()
        shared = local_environment(self.size) | _ON_ONE_CORE | self.variables
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.processes.append(context.Process(target=_serve, args=(theirs, variables)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()


def _forking_context():
    """Ranks fork from a server that has made the slow imports once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    with patch.dict(os.environ, _ON_ONE_CORE):
        forkserver.ensure_running()
    return context


def _receive(pipe):
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        return None, "has died"


def _serve(pipe, variables):
    os.environ.update(variables)
    gc.freeze()  # DeepSpeed collects garbage at every start, which would walk all that was imported.
    while True:
        try:
            function, arguments, keywords = pipe.recv()
            answer = function(*arguments, **keywords), None
        except EOFError:
            return
        except BaseException:
            answer = None, traceback.format_exc(limit=-8)
        pipe.send_bytes(pickle.dumps(answer))  # Not `send`, which would pass tensors through shared memory.

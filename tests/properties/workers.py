"""Runs cases in processes of their own, so that a crash or a hang costs one case and not the run."""

import faulthandler
import multiprocessing
import time
import traceback
from multiprocessing.connection import wait

import torch

from tests.properties import catalogue
from tests.properties.paths import available_paths


def gpu_is_broken():
    """An illegal access spoils a process's every later call."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def serve(connection, threads):
    faulthandler.enable()
    torch.set_num_threads(threads)
    available = available_paths()
    while name := connection.recv():
        try:
            paths, failure = catalogue.report(name, available)
        except Exception:
            paths, failure = [], catalogue.failure_text(name, traceback.format_exc(-4).splitlines())
        connection.send((paths, failure, failure is not None and gpu_is_broken()))


class Worker:
    def __init__(self, threads):
        # Forking saves each worker the import of torch. It is safe while this process has run no operator.
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, threads), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, name):
        self.name, self.began = name, time.monotonic()
        self.connection.send(name)

    def outcome(self, patience):
        """The paths, the failure and whether the worker is lost; or None while it is busy."""
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, ConnectionError):
                self.process.join()
                reason = f"the process ended with status {self.process.exitcode}"
        elif time.monotonic() - self.began > patience:
            reason = f"no result after {patience:g} s"
        else:
            return None
        return [], catalogue.failure_text(self.name, [reason]), True

    def stop(self):
        self.process.kill()
        self.connection.close()


def run_cases(names, jobs, threads, patience):
    """Yields (name, paths, failure, seconds) for each of the names, which it takes one at a time."""
    busy = []

    def hand_out(worker):
        if name := next(names, None):
            busy.append(worker or Worker(threads))
            busy[-1].begin(name)
        elif worker:
            worker.stop()

    for _ in range(jobs):
        hand_out(None)
    while busy:
        ready = wait([worker.connection for worker in busy], timeout=1)
        overdue = time.monotonic() - patience
        for worker in [worker for worker in busy if worker.connection in ready or worker.began < overdue]:
            if outcome := worker.outcome(patience):
                paths, failure, lost = outcome
                yield worker.name, paths, failure, time.monotonic() - worker.began
                busy.remove(worker)
                if lost:
                    worker.stop()
                hand_out(None if lost else worker)

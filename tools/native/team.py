"""A team of threads that help with launches, as OpenMP's do with parallel regions.

The thread that runs a launch opens a job, and takes cubes itself. Helpers join while the job is open, and the launch
waits only for those that have joined. So a helper that is asleep, or has no core, delays nothing, and nothing can
deadlock. A thread that waits spins for a short time, offering its core to others, and then sleeps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from rudac.ir.dtypes import BOOL, I32, I64, DType
from rudac.lower.cpu.scheduling import CHUNKS_PER_SHARE, Schedule
from rudac.lower.mlir.code import Code, Register, declared, select, types_of
from rudac.lower.mlir.pointers import as_pointer, call_address, stack_words, store_word, trampoline
from rudac.lower.mlir.syntax import ROLLED, braces, commas
from rudac.runtime.drivers.native import JOBS, Job, Seat, TeamState
from rudac.runtime.drivers.workers import WORKER_BYTES
from rudac.targets.cpus import CACHE_LINE

#: Long enough for host code, and a little Python, between two launches. Waking a thread takes a fifth of this.
SPIN_NANOSECONDS = 250_000
#: A spinning thread offers its core to others after so many pauses, which is every few microseconds.
_PAUSES = 256

#: A job's state has these flags, and below them the count of its helpers.
_TAKEN, _OPEN = 1 << 30, 1 << 29
_COUNT = _OPEN - 1

_FUTEX_WAIT, _FUTEX_WAKE = 128, 129
_CLOCK_MONOTONIC = 1


class _System(NamedTuple):
    """The instruction for a spin loop, and the numbers of Linux's system calls."""

    pause: str
    futex: int
    sched_yield: int


_SYSTEMS = {"x86_64": _System("pause", 202, 24), "aarch64": _System("isb", 98, 124), "riscv64": _System("nop", 98, 124)}


class _Field(Protocol):
    """A field of a `ctypes.Structure`."""

    @property
    def offset(self) -> int: ...

    @property
    def size(self) -> int: ...


class _Word(NamedTuple):
    """An integer in memory that threads share."""

    address: Register
    dtype: DType

    @classmethod
    def of(cls, base: Register, field: _Field) -> "_Word":
        return cls(base + field.offset, I32 if field.size == 4 else I64)

    def load(self) -> Register:
        order = f"atomic seq_cst <alignment = {self.dtype.itemsize}>"
        text = f"llvm.load {as_pointer(self.address)} {order} : !llvm.ptr -> {self.dtype}"
        return self.address.code.value(text, self.dtype)

    def store(self, value: Register) -> None:
        """A later update publishes it."""
        order = f"atomic release <alignment = {self.dtype.itemsize}>"
        value.code.emit(f"llvm.store {value}, {as_pointer(self.address)} {order} : {self.dtype}, !llvm.ptr")

    def update(self, kind: str, number: int) -> Register:
        """An atomic, by its name in LLVM. Returns what the word held."""
        code = self.address.code
        operands = f"{as_pointer(self.address)}, {code.constant(number, self.dtype)}"
        return code.value(f"llvm.atomicrmw {kind} {operands} seq_cst : !llvm.ptr, {self.dtype}", self.dtype)


class _Writer:
    """Each public method writes the body of the function of its name. All their parameters are i64."""

    def __init__(self, architecture: str) -> None:
        self.code = Code()
        self._system = _SYSTEMS[architecture]
        self._schedule_room = stack_words(self.code, len(Schedule._fields))

    def _call(self, name: str, *arguments: Register) -> None:
        self.code.emit(f"func.call @{name}({commas(arguments)}) : ({types_of(arguments)}) -> ()")

    def _syscall(self, team: Register, *arguments: Register | int) -> None:
        call_address(_Word.of(team, TeamState.syscall).load(), [self.code.integer(number) for number in arguments])

    def _wake(self, team: Register, word: _Word, count: Register | int) -> None:
        self._syscall(team, self._system.futex, word.address, _FUTEX_WAKE, count)

    def _wait(self, team: Register, word: _Word, seen: Register, sleepers: _Word) -> None:
        self._call("wait", team, word.address, seen.resize(I64), sleepers.address)

    def _now(self, team: Register, timespec: Register) -> Register:
        call_address(_Word.of(team, TeamState.clock_gettime).load(), [self.code.integer(_CLOCK_MONOTONIC), timespec])
        return _Word(timespec, I64).load() * 10**9 + _Word(timespec + 8, I64).load()

    @staticmethod
    def _job(team: Register, number: Register) -> Register:
        return team + TeamState.jobs.offset + number * (TeamState.jobs.size // JOBS)

    def _spin(self, word: _Word, seen: Register) -> Register:
        """Whether the word is still the same after some pauses."""
        code = self.code
        state = [code.constant(True, BOOL), code.integer(0)]
        with code.while_loop(state):
            code.emit(f'llvm.inline_asm has_side_effects "{self._system.pause}", "" : () -> ()')
            pauses = state[1] + 1
            state[:] = word.load().equals(seen) & (pauses < _PAUSES), pauses
        return word.load().equals(seen)

    def wait(self, team: Register, address: Register, wide_seen: Register, sleepers_address: Register) -> None:
        """Return when the word at `address` has changed, or perhaps sooner. Whoever changes it wakes any sleepers."""
        code = self.code
        word, seen, sleepers = _Word(address, I32), wide_seen.resize(I32), _Word(sleepers_address, I32)
        timespec = stack_words(code, 2)
        with code.when(self._spin(word, seen)):
            deadline = self._now(team, timespec) + SPIN_NANOSECONDS
            state = [code.constant(True, BOOL)]
            with code.while_loop(state):
                self._syscall(team, self._system.sched_yield)
                state[:] = [self._spin(word, seen) & (self._now(team, timespec) < deadline)]
            with code.when(word.load().equals(seen)):
                sleepers.update("add", 1)
                self._syscall(team, self._system.futex, address, _FUTEX_WAIT, wide_seen, 0)
                sleepers.update("sub", 1)

    # The thread that runs a launch

    def fork(self, seat: Register, body: Register, frame: Register, scratch: Register, cubes: Register) -> None:
        """Run `body(frame, scratch, schedule)` on this thread, and on any helpers that come in time."""
        code = self.code
        team = _Word.of(seat, Seat.team).load()
        scratch = select(scratch.differs(0), scratch, _Word.of(seat, Seat.scratch).load())
        none, one = code.integer(0), code.integer(1)
        counter = stack_words(code, 1)
        store_word(counter, none)
        alone = Schedule(counter, queues=one, home=none, parts=one)
        (job,) = code.if_else(team.differs(0) & (cubes > 1), lambda: [self._take_job(team)], lambda: [none])
        code.if_else(
            job.differs(0),
            partial(self._lead, team, job, body, frame, scratch, cubes),
            partial(call_address, body, [frame, scratch, alone.store(self._schedule_room)]),
        )

    def _schedule(self, job: Register, workers: Register, home: Register) -> Register:
        schedule = Schedule(job + Job.counters.offset, workers, home, self.code.integer(CHUNKS_PER_SHARE))
        return schedule.store(self._schedule_room)

    def _take_job(self, team: Register) -> Register:
        """The address of a job that was free, or 0."""
        code = self.code
        state = [code.constant(True, BOOL), code.integer(0), code.integer(0)]
        with code.while_loop(state):
            number = state[1]
            job = self._job(team, number)
            was_free = (_Word.of(job, Job.state).update("_or", _TAKEN) & _TAKEN).equals(0)
            state[:] = ~was_free & (number + 1 < JOBS), number + 1, select(was_free, job, 0)
        return state[2]

    def _lead(
        self, team: Register, job: Register, body: Register, frame: Register, scratch: Register, cubes: Register
    ) -> None:
        code = self.code
        helpers = _Word.of(team, TeamState.helpers).load()
        workers = select(cubes <= helpers, cubes, helpers + 1)
        for field, value in (Job.body, body), (Job.frame, frame), (Job.workers, workers):
            _Word.of(job, field).store(value)
        with code.for_loop(0, workers, attributes=ROLLED) as queue:
            store_word(job + Job.counters.offset + queue * CACHE_LINE, code.integer(0))
        job_state, epoch = _Word.of(job, Job.state), _Word.of(team, TeamState.epoch)
        job_state.update("_or", _OPEN)
        epoch.update("add", 1)
        awake = helpers - _Word.of(team, TeamState.sleepers).load().resize(I64)
        missing = workers - 1 - awake
        with code.when(missing > 0):
            self._wake(team, epoch, missing)

        call_address(body, [frame, scratch, self._schedule(job, workers, code.integer(0))])

        seen = job_state.update("_and", ~_OPEN) & ~_OPEN
        state = [(seen & _COUNT).differs(0), seen]
        with code.while_loop(state):
            self._wait(team, job_state, state[1], _Word.of(job, Job.sleepers))
            seen = job_state.load()
            state[:] = (seen & _COUNT).differs(0), seen
        job_state.update("_and", ~_TAKEN)

    # The helpers

    def serve(self, team: Register) -> None:
        """Help with jobs until the team is dismissed. A thread that the team has no place for only waits for that."""
        code = self.code
        number = _Word.of(team, TeamState.arrived).update("add", 1).resize(I64)
        has_place = number < _Word.of(team, TeamState.helpers).load()
        scratch = _Word.of(team, TeamState.scratch).load() + number * WORKER_BYTES
        epoch, dismissed = _Word.of(team, TeamState.epoch), _Word.of(team, TeamState.is_dismissed)

        def help_once(seen: Register) -> None:
            with code.for_loop(0, JOBS, attributes=ROLLED) as at:
                self._join(team, self._job(team, at), scratch, number)
            self._wait(team, epoch, seen, _Word.of(team, TeamState.sleepers))

        sleep = partial(self._syscall, team, self._system.futex, dismissed.address, _FUTEX_WAIT, 0, 0)
        # The epoch is read first, so that whatever happens later ends the wait.
        seen = epoch.load()
        state = [dismissed.load().equals(0), seen]
        with code.while_loop(state):
            code.if_else(has_place, partial(help_once, state[1]), sleep)
            seen = epoch.load()
            state[:] = dismissed.load().equals(0), seen

    def _join(self, team: Register, job: Register, scratch: Register, number: Register) -> None:
        code = self.code
        job_state = _Word.of(job, Job.state)
        with code.when((job_state.load() & _OPEN).differs(0)):
            # From here on the job cannot end, and so cannot be replaced.
            before = job_state.update("add", 1)
            workers = _Word.of(job, Job.workers).load()
            has_room = (before & _COUNT).resize(I64) + 1 < workers
            with code.when((before & _OPEN).differs(0) & has_room):
                frame = _Word.of(job, Job.frame).load()
                schedule = self._schedule(job, workers, number % (workers - 1) + 1)
                call_address(_Word.of(job, Job.body).load(), [frame, scratch, schedule])
            job_state.update("sub", 1)
            with code.when(_Word.of(job, Job.sleepers).load().differs(0)):
                self._wake(team, job_state, 1)

    def dismiss(self, team: Register) -> None:
        """Make every thread return from `serve`."""
        code = self.code
        epoch, dismissed = _Word.of(team, TeamState.epoch), _Word.of(team, TeamState.is_dismissed)
        dismissed.update("xchg", 1)
        epoch.update("add", 1)
        with code.when(_Word.of(team, TeamState.sleepers).load().differs(0)):
            self._wake(team, epoch, I32.max)
        with code.when(_Word.of(team, TeamState.arrived).load().resize(I64) > _Word.of(team, TeamState.helpers).load()):
            self._wake(team, dismissed, I32.max)


#: Each function, with its number of parameters.
FUNCTIONS: Sequence[tuple[Callable[..., None], int]] = (
    (_Writer.wait, 4),
    (_Writer.fork, 5),
    (_Writer.serve, 1),
    (_Writer.dismiss, 1),
)


def definitions(architecture: str, attribute: str) -> list[str]:
    functions = [trampoline(architecture)]
    for write, count in FUNCTIONS:
        writer = _Writer(architecture)
        parameters = [writer.code.fresh(I64) for _ in range(count)]
        write(writer, *parameters)
        header = f"func.func private @{write.__name__}({declared(parameters)}) attributes {{{attribute}}}"
        functions.append(braces(header, str(writer.code), "return"))
    return functions
